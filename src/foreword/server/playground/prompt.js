// An answer of /explain, with what the views need to look up.

const ROLES = new Map([
  ["system", "system"],
  ["developer", "system"],
  ["user", "user"],
  ["assistant", "assistant"],
  ["tool", "result"],
  ["function", "result"],
]);

/** Each has a colour in style.css. */
export const ORIGINS = {
  template: "Template",
  tools: "Tools",
  system: "System",
  user: "User",
  assistant: "Assistant",
  call: "Tool call",
  result: "Tool result",
  other: "Other",
};

export const originOfRole = (role) => ROLES.get(role) ?? "other";

export class Prompt {
  constructor(explanation, request) {
    Object.assign(this, explanation);
    this.request = request;
    this.length = this.token_ids.length;
    this.spanAt = new Uint32Array(this.length);
    this.spans.forEach(({ start, end }, index) => this.spanAt.fill(index, start, end));
    this.origins = this.spans.map(({ source }) => this.originOf(source));
  }

  originOf(source) {
    if (source === "template") return "template";
    if (/^(tools|functions)\b/.test(source)) return "tools";
    const [, index, call] = /^messages\[(\d+)\](\.tool_calls|\.function_call)?/.exec(source) ?? [];
    return call ? "call" : originOfRole(this.request.messages[index]?.role);
  }

  /** How many tokens of each message are tool calls. */
  callTokens() {
    const counts = new Map();
    this.spans.forEach(({ start, end, source }, index) => {
      const [message] = source.split(".");
      if (this.origins[index] === "call") counts.set(message, (counts.get(message) ?? 0) + end - start);
    });
    return counts;
  }

  /** The first token of a source or of anything inside it; undefined if it left none. */
  firstTokenOf(source) {
    const within = (it) => it === source || it.startsWith(`${source}.`) || it.startsWith(`${source}[`);
    return this.spans.find((span) => within(span.source))?.start;
  }
}
