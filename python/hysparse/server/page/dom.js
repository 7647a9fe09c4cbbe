export const byId = (id) => document.getElementById(id);

// Strings among the children become text. Nothing on this page is ever parsed as HTML.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

export const button = (label, onclick) => element("button", { type: "button", onclick }, label);

export function showProblem(text) {
  Object.assign(byId("problem"), { textContent: text, hidden: !text });
}

export const count = (number) => Math.round(number).toLocaleString("en");

// For this tab alone. A full or forbidden store costs only what a reload would have restored.
export const tabStore = {
  get(name, absent) {
    try {
      return JSON.parse(sessionStorage.getItem(name)) ?? absent;
    } catch {
      return absent;
    }
  },
  set(name, value) {
    try {
      sessionStorage.removeItem(name);
      sessionStorage.setItem(name, JSON.stringify(value));
    } catch {}
  },
};
