// Joins the editors to the server and to the views.

import { call, useKey } from "./api.js";
import { Chat } from "./chat.js";
import { Comparison } from "./compare.js";
import { byId, fill } from "./dom.js";
import { Editor } from "./editor.js";
import { EXAMPLES } from "./examples.js";
import { JsonError, format, withField } from "./json.js";
import { Prompt } from "./prompt.js";
import { showConstraint, showSummary, showUsage } from "./summary.js";
import { Tabs } from "./tabs.js";
import { TokenView } from "./tokens.js";

const TYPING_PAUSE_MS = 250;

const editors = { a: new Editor(byId("request-a"), changed), b: new Editor(byId("request-b"), changed) };
const tabs = new Tabs(document.querySelector("[role=tablist]"), selected);
const tokens = new TokenView(byId("tokens"), reveal);
const comparison = new Comparison(editors);
const chat = new Chat(editors.a, named, chatFailed);

/** The last body that each editor had explained, and its prompt. */
const explained = { a: {}, b: {} };
/** The prompt that each tab shows. A tab is drawn only when it is open. */
const drawn = {};
let models = null;
let timer;
let pending = new AbortController();

function reveal(path) {
  editors.a.reveal(path);
}

function goTo(index) {
  tabs.select("tokens");
  tokens.goTo(index);
}

/** A request's own model comes before the chosen one. */
const modelOf = (request) => models?.get(request?.model || byId("model").value);

function named(text) {
  const withModel = withField(text, "model", byId("model").value);
  return JSON.parse(text).model ? text : withModel;
}

function changed({ typed } = {}) {
  if (!models) return;
  clearTimeout(timer);
  pending.abort();
  byId("result").setAttribute("aria-busy", true);
  timer = setTimeout(refresh, typed ? TYPING_PAUSE_MS : 0);
}

function selected(tab) {
  const isComparing = tab === "compare";
  byId("request-b").hidden = !isComparing;
  byId("text-a").labels[0].textContent = isComparing ? "Request A" : "Request";
  if (isComparing && !editors.b.text) editors.b.text = editors.a.text;
  if (isComparing || tab === "chat") changed();
  else draw();
}

async function refresh() {
  const { signal } = (pending = new AbortController());
  try {
    if (tabs.current === "chat") showChat();
    const a = await explain("a", signal);
    byId("result").classList.toggle("stale", !a);
    draw();
    if (tabs.current === "compare") await compare(a, await explain("b", signal), signal);
    announce("");
  } catch (error) {
    if (signal.aborted) return;
    byId("result").classList.add("stale");
    fail(error);
  }
  if (!signal.aborted) byId("result").setAttribute("aria-busy", false);
}

/** Null if the request is at fault, which its editor then shows. */
async function explain(side, signal) {
  const editor = editors[side];
  try {
    const body = named(editor.text);
    if (body !== explained[side].body) {
      const prompt = new Prompt(await call("explain", body, signal), JSON.parse(body));
      explained[side] = { body, prompt };
    }
    editor.report(null);
    return explained[side];
  } catch (error) {
    if (signal.aborted || !(error instanceof JsonError || [400, 404, 413].includes(error.status))) throw error;
    editor.report(error);
    return null;
  }
}

function draw() {
  const { prompt } = explained.a;
  if (!prompt || drawn[tabs.current] === prompt) return;
  drawn[tabs.current] = prompt;
  if (tabs.current === "usage") showUsage(prompt, goTo);
  if (tabs.current === "constraint") showConstraint(prompt);
  if (tabs.current !== "tokens") return;
  showSummary(prompt, modelOf(prompt.request)?.max_model_len, { goTo, reveal });
  tokens.show(prompt);
}

async function compare(a, b, signal) {
  if (!a || !b) return comparison.clear(`Request ${a ? "B" : "A"} has an error.`);
  try {
    comparison.show({ a: a.prompt, b: b.prompt }, await call("diff", `{"a":${a.body},"b":${b.body}}`, signal));
  } catch (error) {
    if (![400, 413].includes(error.status)) throw error;
    comparison.clear(error.message);
  }
}

function showChat() {
  let request = null;
  try {
    request = JSON.parse(editors.a.text);
  } catch {
    // The editor reports it.
  }
  chat.show(request, Boolean((modelOf(request) ?? modelOf(null)).engine));
}

function chatFailed(error) {
  showChat();
  if (error.param) editors.a.report(error);
  if (error.status === 401) fail(error);
}

function announce(message) {
  byId("banner").textContent = message;
  byId("banner").hidden = !message;
}

function fail(error) {
  if (error.status !== 401) return announce(error.message);
  announce(byId("key").value ? "The server refused that key." : "This server needs an API key.");
  byId("key-form").hidden = false;
  byId("key").select();
  byId("key").focus();
}

async function connect() {
  try {
    const [listing, engines] = await Promise.all([call("v1/models"), call("engines")]);
    models = new Map(listing.data.map((model) => [model.id, { ...model, engine: engines[model.id] }]));
  } catch (error) {
    byId("result").setAttribute("aria-busy", false);
    return fail(error);
  }
  fill(byId("model"), [...models.keys()].map((name) => new Option(name, name)));
  byId("model-label").hidden = false;
  if (!byId("key-form").hidden) byId("text-a").focus();
  byId("key-form").hidden = true;
  changed();
}

function loadExample(name) {
  editors.a.text = format(JSON.stringify(EXAMPLES[name]));
}

byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey(byId("key").value.trim());
  connect();
});
byId("model").addEventListener("change", () => changed());
byId("copy").addEventListener("click", () => (editors.b.text = editors.a.text));
byId("text-a").addEventListener("input", () => (byId("example").value = ""));
byId("example").append(...Object.keys(EXAMPLES).map((name) => new Option(name)));
byId("example").addEventListener("change", ({ target }) => target.value && loadExample(target.value));

tabs.select("tokens");
// A browser may have brought back the text after a reload.
if (!editors.a.text) loadExample("Conversation");
connect();
