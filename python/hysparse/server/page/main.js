import { request, useKey } from "./api.js";
import { startChat } from "./chat.js";
import { byId, count, showProblem } from "./dom.js";
import { showRequests } from "./requests.js";

const watching = () => location.hash === "#requests";

function showView() {
  byId("chat-view").hidden = watching();
  byId("requests-view").hidden = !watching();
  for (const link of document.querySelectorAll("nav a"))
    link.ariaCurrent = (link.hash === "#requests") === watching() ? "page" : null;
  if (watching()) showRequests();
}

async function showModel() {
  try {
    const [model] = (await (await request("v1/models")).json()).data;
    byId("model").textContent = `${model.id}, ${count(model.max_input_tokens)} tokens`;
    showProblem("");
    byId("draft").focus();
  } catch (error) {
    showProblem(error.message);
    byId("key").focus();
  }
}

byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  showModel();
};
addEventListener("hashchange", showView);
setInterval(() => watching() && !document.hidden && byId("key-form").hidden && showRequests(), 1000);
startChat();
showView();
showModel();
