import { events, request } from "./api.js";
import { button, byId, count, element, showProblem, tabStore } from "./dom.js";
import { readText } from "./files.js";
import { markdown } from "./markdown.js";
import { strip } from "./strip.js";

// Each has a role and a text. The user's may have files, and the assistant's reasoning and a note.
let messages = tabStore.get("messages", []);
let attached = [];
let running = null; // the reply's AbortController
const items = new WeakMap(); // each message's node

function folded(title, content) {
  return element("details", {}, element("summary", {}, title), content);
}

function bodyOf({ role, text, files = [], reasoning, note }) {
  return [
    ...files.map((file) => folded(`${file.name}, ${count(file.text.length)} characters`, element("pre", { tabIndex: 0 }, file.text))),
    reasoning && folded("Reasoning", element("p", {}, reasoning)),
    role === "user" ? element("div", { className: "plain" }, text) : markdown(text),
    note && element("p", { className: "note" }, note),
  ];
}

function draw(message) {
  const tools = element("div", { className: "buttons" }, element("b", {}, message.role === "user" ? "You" : "Assistant"));
  tools.append(button("Edit", () => edit(message)), button("Delete", () => remove(message)));
  const item = element("li", { className: `message ${message.role}` }, tools, element("div", {}, bodyOf(message)));
  items.get(message)?.replaceWith(item);
  items.set(message, item);
  return item;
}

// While it streams. The fold stays the same node, or it could not be opened.
function redrawBody(message) {
  const item = items.get(message);
  const following = innerHeight + scrollY >= document.body.scrollHeight - 40;
  const parts = bodyOf(message).filter(Boolean);
  const fold = item.querySelector("details");
  if (fold) fold.lastChild.replaceWith(parts.shift().lastChild);
  for (const old of [...item.lastChild.children]) if (old !== fold) old.remove();
  item.lastChild.append(...parts);
  if (following) scrollTo(0, document.body.scrollHeight);
}

function changed() {
  tabStore.set("messages", messages);
  byId("welcome").hidden = messages.length > 0;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
  byId("retry").disabled = Boolean(running) || !messages.some((message) => message.role === "user");
  const chips = attached.map((file) => {
    const detach = () => {
      attached = attached.filter((each) => each !== file);
      changed();
      byId("draft").focus();
    };
    return element("li", {}, Object.assign(button(`${file.name} ×`, detach), { ariaLabel: `Remove ${file.name}` }));
  });
  byId("attached").replaceChildren(...chips);
}

function add(message) {
  messages.push(message);
  byId("messages").append(draw(message));
  scrollTo(0, document.body.scrollHeight);
}

function drop(message) {
  messages = messages.filter((each) => each !== message);
  items.get(message).remove();
}

function remove(message) {
  if (message === messages.at(-1)) running?.abort();
  drop(message);
  changed();
  byId("draft").focus({ preventScroll: true });
}

// Later messages stay, so the next request shows what the edit costs.
function edit(message) {
  if (message === messages.at(-1)) running?.abort();
  const editor = element("textarea", { value: message.text, ariaLabel: "Edited message" });
  const close = (save) => {
    if (save) message.text = editor.value;
    draw(message).querySelector("button").focus();
    changed();
    if (save && !running && message === messages.findLast((each) => each.role === "user")) retry();
  };
  editor.onkeydown = (event) => {
    if (isSubmit(event)) close(true);
    if (event.key === "Escape") close(false);
    event.stopPropagation();
  };
  const choices = element("div", { className: "buttons" }, button("Save", () => close(true)), button("Cancel", () => close(false)));
  items.get(message).replaceChildren(editor, choices);
  editor.focus();
}

function isSubmit(event) {
  const submits = event.key === "Enter" && !event.shiftKey && !event.isComposing;
  if (submits) event.preventDefault();
  return submits;
}

async function reply() {
  const history = messages.map(({ role, text, files = [], reasoning }) => ({
    role,
    content: [...files.map((file) => file.text), text].filter(Boolean).join("\n"),
    reasoning_content: reasoning,
  }));
  const message = { role: "assistant", text: "", reasoning: "" };
  const { signal } = (running = new AbortController());
  let progress;
  let frame = 0;
  const redraw = () => {
    frame = 0;
    if (!items.get(message).querySelector("textarea")) redrawBody(message);
  };
  showProblem("");
  add(message);
  byId("context").ariaBusy = "true";
  byId("context").replaceChildren(element("p", { className: "note" }, "Waiting for the engine"));
  changed();
  try {
    const body = { messages: history, stream: true, return_progress: true, enable_thinking: byId("think").checked };
    for await (const event of events(await request("v1/chat/completions", body, signal))) {
      const { delta, finish_reason } = event.choices[0];
      message.text += delta.content ?? "";
      message.reasoning += delta.reasoning_content ?? "";
      if (finish_reason === "length") message.note = "The context is full. Delete earlier messages to go on.";
      progress = event.prompt_progress ?? progress;
      if (event.timings) byId("context").replaceChildren(...strip(progress, event.timings));
      frame ||= requestAnimationFrame(redraw);
    }
  } catch (error) {
    message.note = signal.aborted ? "Stopped." : "";
    if (!signal.aborted) showProblem(error.message);
    if (!progress) byId("context").replaceChildren();
  }
  running = null;
  byId("context").ariaBusy = "false";
  redraw();
  if (!message.text && !message.reasoning) drop(message);
  changed();
}

function retry() {
  const removed = messages.slice(messages.findLastIndex((each) => each.role === "user") + 1);
  removed.forEach(drop);
  byId("draft").focus();
  reply();
}

function send(event) {
  event.preventDefault();
  const text = byId("draft").value;
  if (running || !(text.trim() || attached.length)) return;
  add({ role: "user", text, files: attached });
  [attached, byId("draft").value] = [[], ""];
  byId("draft").focus();
  reply();
}

async function attach(files) {
  showProblem("");
  for (const file of files) {
    await readText(file).then((read) => attached.push(read), (error) => showProblem(error.message));
  }
  changed();
}

export function startChat() {
  byId("composer").onsubmit = send;
  byId("draft").onkeydown = (event) => void (isSubmit(event) && send(event));
  byId("retry").onclick = retry;
  byId("stop").onclick = () => {
    running?.abort();
    byId("draft").focus();
  };
  addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
  byId("attach").onclick = () => byId("files").click();
  byId("files").onchange = async ({ target }) => {
    await attach([...target.files]);
    target.value = "";
  };
  // Else the browser would leave the page to show the file.
  addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    attach([...event.dataTransfer.files]);
  });
  byId("clear").onclick = () => {
    if (messages.length && !confirm("Delete this chat?")) return;
    running?.abort();
    messages.forEach(drop);
    byId("context").replaceChildren();
    showProblem("");
    changed();
    byId("draft").focus();
  };
  byId("messages").append(...messages.map(draw));
  changed();
}
