// A prompt from left to right, coloured by where its cache entries came from.
import { count, element } from "./dom.js";

const NAMES = { exact: "reused exactly", spliced: "spliced", computed: "computed", unread: "still to read" };

// Pairs of a kind and a number of tokens, in order.
function runsOf({ total, position, reused }) {
  const runs = [];
  let at = 0;
  for (const [first, end, kind] of [...reused, [total, total, "exact"]]) {
    const reached = Math.min(first, Math.max(at, position));
    runs.push(["computed", reached - at], ["unread", first - reached], [kind, end - first]);
    at = end;
  }
  return runs.filter(([, tokens]) => tokens > 0);
}

function describe({ prompt_n, prompt_ms, prompt_per_second, predicted_n, predicted_per_second }) {
  const read = `Read ${count(prompt_n)} in ${(prompt_ms / 1000).toFixed(2)} s (${count(prompt_per_second)} tokens/s)`;
  return predicted_n ? `${read}, wrote ${count(predicted_n)} (${predicted_per_second.toFixed(1)} tokens/s)` : read;
}

export function strip(progress, timings) {
  const runs = runsOf(progress);
  const bars = runs.map(([kind, tokens]) => {
    const bar = element("span", { className: kind, title: `${count(tokens)} ${NAMES[kind]}` });
    bar.style.flexGrow = tokens;
    return bar;
  });
  const legend = Object.entries(NAMES).map(([kind, name]) => {
    const tokens = runs.reduce((sum, [own, size]) => sum + (own === kind ? size : 0), 0);
    return tokens && element("span", {}, element("span", { className: `swatch ${kind}` }), `${count(tokens)} ${name}`);
  });
  return [
    element("div", { className: "strip", ariaHidden: "true" }, bars),
    element("p", { className: "note legend" }, legend, element("span", {}, describe(timings))),
  ];
}
