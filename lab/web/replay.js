// The page that `replay` writes. Reports link to one episode with the URL fragment #flight=N.
import { createButton, createElement, formatOutcome, readPageData } from "./dom.js";
import { Episode } from "./episode.js";
import { EpisodeView } from "./episode_view.js";
import { Player } from "./player.js";

const pageData = readPageData();
// Each group holds one episode for each run that is shown.
const { episode_groups: groups, report_url: reportUrl, notice } = pageData;
const status = createElement("p.notice", { role: "status" });

async function decompressEpisode({ payload, policy_label }) {
  const stream = new Blob([Uint8Array.fromBase64(payload)]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Episode({ ...(await new Response(stream).json()), policy_label });
}

const formatFragment = ([episode]) => `#flight=${episode.index}`;
const formatGroup = (group) => `${group[0].index}: ${group[0].label} (${group.map(formatOutcome).join("; ")})`;

function selectGroup(groupIndex) {
  if (groups[groupIndex]) location.hash = formatFragment(groups[groupIndex]);
}

const picker = createElement(
  "select",
  { "aria-label": "Flight", onchange: () => selectGroup(picker.selectedIndex) },
  groups.map((group) => createElement("option", {}, formatGroup(group))),
);
const navigation = createElement(
  "nav.picker",
  {},
  createElement("a", { href: reportUrl }, "Report"),
  createButton("‹", "Previous flight", () => selectGroup(picker.selectedIndex - 1)),
  picker,
  createButton("›", "Next flight", () => selectGroup(picker.selectedIndex + 1)),
);
document.querySelector("header").append(navigation);
document.body.append(status);
const player = new Player();

async function loadSelectedGroup() {
  const groupIndex = location.hash ? groups.findIndex((group) => formatFragment(group) === location.hash) : 0;
  picker.selectedIndex = groupIndex;
  if (groupIndex < 0) {
    status.textContent = `This replay has no ${location.hash.slice(1).replace("=", " ")}. Choose a flight from the list, or write it with \`lunar-pilot replay --flights\`.`;
    player.loadViews([]);
    return;
  }
  status.textContent = notice;
  const episodes = await Promise.all(groups[groupIndex].map(decompressEpisode));
  if (picker.selectedIndex === groupIndex)
    player.loadViews(episodes.map((episode) => new EpisodeView(pageData, episode)));
}

addEventListener("hashchange", loadSelectedGroup);
await loadSelectedGroup();
