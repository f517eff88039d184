// Runs one episode of the static page without a browser. Reads {pageData, request}, and prints the episode's messages.
import { json } from "node:stream/consumers";
import { createEpisodeServer } from "../../lab/web/local_server.js";
import { createStudentPolicies } from "../../lab/web/student.js";

const { pageData, request } = await json(process.stdin);
const messages = [];
const connect = createEpisodeServer(pageData, createStudentPolicies(pageData.students));
await connect((message) => messages.push(message))({ ...request, type: "launch" });
console.log(JSON.stringify(messages));
