// What is said about a prompt: its length, the bar and table of usage, notes and the constraint.

import { button, byId, fill, make, number, tokenCount } from "./dom.js";
import { format } from "./json.js";
import { ORIGINS } from "./prompt.js";

const percent = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(1)}%`;
const swatch = (origin) => make("span", `swatch ${origin}`);

export function showSummary(prompt, limit, { goTo, reveal }) {
  byId("count").textContent = tokenCount(prompt.length);
  byId("context").textContent = limit ? `${percent(prompt.length, limit)} of a context of ${number(limit)}` : "";
  byId("context").classList.toggle("over", Boolean(limit) && prompt.length > limit);
  const mask = prompt.assistant_mask;
  byId("mask").disabled = !mask;
  byId("mask").checked &&= Boolean(mask);
  byId("mask-label").textContent = mask ? `Assistant mask: ${tokenCount(mask.reduce((a, b) => a + b, 0))}` : "No mask";
  const calls = prompt.callTokens();
  fill(byId("bar"), prompt.usage.map((it) => segment(prompt, it, calls.get(it.source), goTo)));
  fill(byId("legend"), legend(prompt));
  const maskNotes = prompt.mask_error ? [make("li", "", `No assistant mask: ${prompt.mask_error}`)] : [];
  fill(byId("notes"), [...maskNotes, ...prompt.notes.map((it) => note(it, reveal))]);
}

function segment(prompt, { source, tokens }, callTokens, goTo) {
  const node = make("span", prompt.originOf(source));
  node.style.flexGrow = tokens;
  if (callTokens) node.appendChild(make("div", "call")).style.width = percent(callTokens, tokens);
  node.title = `${source}: ${tokenCount(tokens)}`;
  node.addEventListener("click", () => goTo(prompt.firstTokenOf(source)));
  return node;
}

function legend({ spans, origins }) {
  const totals = {};
  spans.forEach(({ start, end }, index) => (totals[origins[index]] = (totals[origins[index]] ?? 0) + end - start));
  return Object.entries(ORIGINS)
    .filter(([origin]) => totals[origin])
    .map(([origin, name]) => make("li", "", swatch(origin), `${name} `, make("span", "quiet", number(totals[origin]))));
}

function note(text, reveal) {
  const [, field, rest] = /^(\S+)(: .*)$/s.exec(text) ?? [];
  return field ? make("li", "", button(field, () => reveal(field)), rest) : make("li", "", text);
}

export function showUsage(prompt, goTo) {
  const most = prompt.usage.reduce((largest, it) => Math.max(largest, it.tokens), 0);
  const rows = prompt.usage.map(({ source, tokens }) => {
    const origin = prompt.originOf(source);
    const meter = make("div", `meter ${origin}`);
    meter.style.width = percent(tokens, most);
    return make(
      "tr",
      "",
      make("td", "", button(source, () => goTo(prompt.firstTokenOf(source)))),
      make("td", "", swatch(origin), ORIGINS[origin]),
      make("td", "number", number(tokens)),
      make("td", "number quiet", percent(tokens, prompt.length)),
      make("td", "wide", meter),
    );
  });
  fill(byId("usage"), rows);
}

export function showConstraint({ constraint }) {
  const forms = Object.entries(constraint ?? {}).filter(([, form]) => form !== null);
  const none = "Nothing constrains the reply. A response_format, a strict tool or a required call would.";
  const nodes = forms.flatMap(([name, form]) => [make("h4", "", name), make("pre", "", readable(form))]);
  fill(byId("constraint"), constraint ? nodes : [make("p", "empty", none)]);
}

/** A form may be JSON, JSON in a string, or a grammar's text. */
function readable(form) {
  try {
    return format(typeof form === "string" ? form : JSON.stringify(form));
  } catch {
    return typeof form === "string" ? form : JSON.stringify(form, null, 2);
  }
}
