// Chat through the engine. The request is the conversation: each message and reply is written into its text.

import { stream } from "./api.js";
import { byId, fill, make, number, tokenCount } from "./dom.js";
import { withField, withMessage } from "./json.js";
import { originOfRole } from "./prompt.js";

const MAX_SHOWN = 50;
const listOf = (value) => (Array.isArray(value) ? value : []);
const textOf = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));

function bubble(message) {
  const { role, content, tool_calls: calls, reasoning_content: older, reasoning = older } = message ?? {};
  const parts = Array.isArray(content) ? content.map((part) => part?.text ?? `[${textOf(part?.type)}]`) : [content];
  return make(
    "article",
    originOfRole(role),
    make("h4", "", textOf(role)),
    reasoning ? make("p", "reasoning", textOf(reasoning)) : "",
    ...parts.filter(Boolean).map((part) => make("p", "", textOf(part))),
    ...listOf(calls).map((call) => make("pre", "", `${textOf(call?.function?.name)}(${textOf(call?.function?.arguments)})`)),
  );
}

function extend(reply, delta) {
  reply.content += delta.content ?? "";
  const reasoning = delta.reasoning ?? delta.reasoning_content;
  if (reasoning) reply.reasoning = (reply.reasoning ?? "") + reasoning;
  for (const { index, id, function: piece } of delta.tool_calls ?? []) {
    const call = ((reply.tool_calls ??= [])[index] ??= { id, type: "function", function: { name: "", arguments: "" } });
    call.function.name += piece?.name ?? "";
    call.function.arguments += piece?.arguments ?? "";
  }
}

export class Chat {
  #editor;
  #named;
  #onError;
  #running = null;

  /** `named` adds the chosen model to a request's text. */
  constructor(editor, named, onError) {
    this.#editor = editor;
    this.#named = named;
    this.#onError = onError;
    byId("chat-form").addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#running) this.#running.abort();
      else this.#send();
    });
    byId("say").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      if (!this.#running) this.#send();
    });
  }

  show(request, hasEngine) {
    if (this.#running) return;
    byId("no-engine").hidden = hasEngine;
    for (const id of ["transcript", "chat-status", "chat-form"]) byId(id).hidden = !hasEngine;
    this.#list(listOf(request?.messages));
  }

  #list(messages) {
    const earlier = messages.length - MAX_SHOWN;
    const heading = earlier > 0 ? [make("p", "quiet", `The request has ${number(earlier)} more before these.`)] : [];
    fill(byId("transcript"), [...heading, ...messages.slice(-MAX_SHOWN).map(bubble)]);
    byId("transcript").scrollTop = byId("transcript").scrollHeight;
  }

  async #send() {
    const said = byId("say").value;
    const reply = { role: "assistant", content: "" };
    let text = this.#editor.text;
    let failure = null;
    const running = new AbortController();
    this.#setRunning(running);
    try {
      if (said.trim()) text = withMessage(text, { role: "user", content: said });
      byId("say").value = "";
      byId("chat-status").textContent = await this.#receive(text, reply, running.signal);
    } catch (error) {
      failure = running.signal.aborted ? null : error;
      byId("chat-status").textContent = failure?.message ?? "Stopped.";
    }
    byId("chat-status").classList.toggle("failed", Boolean(failure));
    this.#setRunning(null);
    if (!failure) {
      const isEmpty = !reply.content && !reply.reasoning && !reply.tool_calls;
      this.#editor.text = isEmpty ? text : withMessage(text, reply);
      return;
    }
    // The request stays as it was, so that sending again repeats the turn.
    byId("say").value ||= said;
    this.#onError(failure);
  }

  /** Fills `reply`, and returns how it ended. */
  async #receive(text, reply, signal) {
    const body = withField(withField(this.#named(text), "stream", true), "stream_options", { include_usage: true });
    const log = byId("transcript");
    this.#list([...listOf(JSON.parse(text).messages), reply]);
    let [reason, count] = ["", 0];
    for await (const chunk of stream("v1/chat/completions", body, signal)) {
      count = chunk.usage?.completion_tokens ?? count;
      const choice = chunk.choices.find((it) => it.index === 0);
      if (!choice) continue;
      reason = choice.finish_reason ?? reason;
      extend(reply, choice.delta);
      const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      log.lastChild.replaceWith(bubble(reply));
      if (isAtEnd) log.scrollTop = log.scrollHeight;
    }
    return `${tokenCount(count)}; finish reason: ${reason}`;
  }

  #setRunning(running) {
    this.#running = running;
    this.#editor.locked = Boolean(running);
    byId("send").textContent = running ? "Stop" : "Send";
    byId("transcript").setAttribute("aria-busy", Boolean(running));
    if (running) byId("chat-status").textContent = "";
  }
}
