// The page that `lab --static` writes. It needs no server.
import { readPageData } from "./dom.js";
import { LiveLab } from "./live.js";
import { createEpisodeServer } from "./local_server.js";
import { createStudentPolicies } from "./student.js";

const pageData = readPageData();
new LiveLab(pageData, createEpisodeServer(pageData, createStudentPolicies(pageData.students)));
