// Recent requests of all clients. The server keeps their counts, and none of their text.
import { request } from "./api.js";
import { byId, count, element, showProblem } from "./dom.js";
import { strip } from "./strip.js";

const REUSE = {
  off: "Reuse is off.",
  prefix: "This model reuses prefixes, so all that follows a change is read again. --reuse splice would keep it, approximately.",
  full: "This model reuses exactly whatever a change leaves alone.",
  splice: "What follows a change is spliced, which is approximate until the server is idle and reads it again.",
};

function departureOf({ departure, turn, turns, state, prompt_progress: { total } }) {
  if (state === "waiting") return "";
  if (departure === total) return "All of it was cached.";
  if (departure === 0) return "It matches nothing cached at its start.";
  return `It departs from the cache at token ${count(departure)}${turn ? `, in turn ${turn} of ${turns}` : ""}.`;
}

function row(entry) {
  const time = new Date(entry.began * 1000).toLocaleTimeString();
  const title = [time, entry.path, entry.client, entry.state].filter(Boolean).join(" · ");
  const departure = element("p", { className: "note" }, departureOf(entry));
  return element("li", {}, element("div", {}, title), strip(entry.prompt_progress, entry.timings), departure);
}

let shown = "";

export async function showRequests() {
  try {
    const text = await (await request("activity")).text();
    showProblem("");
    if (text === shown) return;
    const { reuse, requests } = JSON.parse((shown = text));
    byId("reuse").textContent = `${REUSE[reuse]}${requests.length ? "" : " There has been no request yet."}`;
    byId("requests").replaceChildren(...requests.map(row));
  } catch (error) {
    showProblem(error.message);
  }
}
