// The Markdown that models write, as nodes. HTML stays text, and images become links, so nothing is fetched.
import { element } from "./dom.js";

const MOST_DEPTH = 12;
const FENCE = /^\s*(`{3,}|~{3,})[^`]*$/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ {0,3}(?:-{3,}|\*{3,}|_{3,}) *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)(?:[-*+]|(\d{1,9})[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
// Every repetition is bounded, so that stray marks cost linear time.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,500}?)\k<ticks>/,
    /!?\[(?<label>[^[\]]{1,300})\]\((?<url>https?:\/\/[^\s)]{1,2000})\)/,
    /\*\*(?<strong>\S.{0,500}?)\*\*(?!\*)/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,500}?)(?<!\s)\k<mark>(?![\w*])/,
    /~~(?<del>\S.{0,500}?)~~/,
  ].map((part) => part.source).join("|"),
  "g",
);

function inline(text) {
  const nodes = [];
  let end = 0;
  for (const match of text.matchAll(INLINE)) {
    const { escaped, code, label, url } = match.groups;
    const tag = ["strong", "em", "del"].find((name) => match.groups[name]);
    nodes.push(text.slice(end, match.index));
    if (escaped) nodes.push(escaped);
    if (code) nodes.push(element("code", {}, code));
    if (url) nodes.push(element("a", { href: url, target: "_blank", rel: "noopener noreferrer" }, label));
    if (tag) nodes.push(element(tag, {}, inline(match.groups[tag])));
    end = match.index + match[0].length;
  }
  return [...nodes, text.slice(end)];
}

const indentOf = (line) => line.search(/\S|$/);
const dedent = (line, most) => line.slice(Math.min(most, indentOf(line)));

function tableRow(line, tag) {
  const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  return element("tr", {}, cells.map((cell) => element(tag, {}, inline(cell.trim()))));
}

function blocks(lines, depth) {
  if (depth > MOST_DEPTH) return [element("p", {}, lines.join("\n"))];
  const nodes = [];
  let at = 0;
  const takeWhile = (test) => {
    const first = at;
    while (at < lines.length && test(lines[at])) at++;
    return lines.slice(first, at);
  };
  const startsTable = () => lines[at].includes("|") && TABLE_RULE.test(lines[at + 1] ?? "");
  const isProse = (line) => line.trim() && !startsTable() && ![FENCE, HEADING, RULE, QUOTE, ITEM].some((kind) => kind.test(line));

  while (at < lines.length) {
    const line = lines[at];
    let match;
    if (isProse(line)) {
      nodes.push(element("p", {}, inline(takeWhile(isProse).join("\n"))));
    } else if ((match = FENCE.exec(line))) {
      at++;
      const code = takeWhile((each) => !(each.trim().startsWith(match[1]) && /^[`~]+$/.test(each.trim())));
      at++;
      nodes.push(element("pre", { tabIndex: 0 }, element("code", {}, code.map((each) => dedent(each, indentOf(line))).join("\n"))));
    } else if (QUOTE.test(line)) {
      const quoted = takeWhile((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, ""));
      nodes.push(element("blockquote", {}, blocks(quoted, depth + 1)));
    } else if ((match = ITEM.exec(line))) {
      at++;
      const rest = takeWhile((each) => !each.trim() || indentOf(each) > match[1].length + 1);
      const own = [line.slice(match[0].length), ...rest.map((each) => dedent(each, match[0].length))];
      const tag = match[2] ? "OL" : "UL";
      if (nodes.at(-1)?.tagName !== tag) nodes.push(element(tag, match[2] ? { start: Number(match[2]) } : {}));
      nodes.at(-1).append(element("li", {}, blocks(own, depth + 1)));
    } else if (startsTable()) {
      at += 2;
      const rows = takeWhile((each) => each.includes("|")).map((each) => tableRow(each, "td"));
      nodes.push(element("table", {}, tableRow(line, "th"), rows));
    } else {
      at++;
      if ((match = HEADING.exec(line))) nodes.push(element(`h${Math.min(6, match[1].length + 1)}`, {}, inline(match[2])));
      if (RULE.test(line)) nodes.push(element("hr"));
    }
  }
  return nodes;
}

export const markdown = (text) => element("div", {}, blocks(text.split("\n"), 0));
