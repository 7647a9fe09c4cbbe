import { byId, tabStore } from "./dom.js";

let key = tabStore.get("key", "");

export function useKey(given) {
  key = given;
  tabStore.set("key", key);
}

// Throws the server's own message.
export async function request(path, body, signal) {
  const headers = { "content-type": "application/json" };
  // A header holds bytes, and the server reads a key as UTF-8.
  if (key) headers["x-api-key"] = String.fromCharCode(...new TextEncoder().encode(key));
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, options).catch((error) => {
    throw signal?.aborted ? error : new Error("The server does not answer.");
  });
  byId("key-form").hidden = response.status !== 401;
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The server answered ${response.status}.`);
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const frames = (pending + piece.value).split("\n\n");
    pending = frames.pop();
    for (const frame of frames) {
      if (frame === "data: [DONE]") return;
      const event = JSON.parse(frame.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("The reply broke off.");
}
