// Finds and edits fields in a request's text. A round trip through JSON.parse would change the prompt:
// it turns 1.0 into 1, rounds large integers and moves keys that look like numbers.

const SPACE = /[ \t\r\n]*/y;
const SCALAR = /true|false|null|-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][+-]?\d+)?/y;
const STRING_STOP = /["\\\x00-\x1f]/g;
const ESCAPE = /\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})/y;
const MAX_DEPTH = 1000;
const LINE_WIDTH = 72;

export class JsonError extends Error {
  constructor(text, at, reason) {
    const lines = text.slice(0, at).split("\n");
    super(`Line ${lines.length}, column ${lines.at(-1).length + 1}: ${reason}.`);
    this.at = at;
  }
}

/** A tree of {start, end, children}. A member of an object also has `key`, and `keyStart`. */
export function scan(text) {
  let at = 0;
  const fail = (reason) => {
    throw new JsonError(text, at, reason);
  };
  const take = (pattern) => {
    pattern.lastIndex = at;
    if (!pattern.test(text)) return false;
    at = pattern.lastIndex;
    return true;
  };
  const skip = (mark) => take(SPACE) && text[at] === mark && ++at;

  function string() {
    for (at++; ; ) {
      at = take(STRING_STOP) ? at - 1 : text.length;
      if (text[at] === '"') return at++;
      if (text[at] !== "\\") fail("close this string, or write its line break or tab as \\n or \\t");
      if (!take(ESCAPE)) fail("this escape is not valid");
    }
  }

  function member(depth) {
    take(SPACE);
    const keyStart = at;
    if (text[at] !== '"') fail("expected a key in double quotes");
    string();
    const key = JSON.parse(text.slice(keyStart, at));
    if (!skip(":")) fail("expected a colon");
    return { ...value(depth), key, keyStart };
  }

  function value(depth) {
    take(SPACE);
    if (depth > MAX_DEPTH) fail("this is nested too deeply");
    const node = { start: at };
    const closer = { "{": "}", "[": "]" }[text[at]];
    if (closer) {
      at++;
      node.children = [];
      if (!skip(closer)) {
        do node.children.push(closer === "}" ? member(depth + 1) : value(depth + 1));
        while (skip(","));
        if (!skip(closer)) fail(`expected a comma or ${closer}`);
      }
    } else if (text[at] === '"') string();
    else if (!take(SCALAR)) fail("expected a value");
    node.end = at;
    return node;
  }

  take(SPACE);
  if (text[at] !== "{") fail("a request is a JSON object, which starts with {");
  const root = value(0);
  take(SPACE);
  if (at < text.length) fail("nothing may follow the request");
  return root;
}

const memberOf = (node, key) => node.children?.findLast((child) => child.key === key);

/** The range of a path such as `messages[1].content`, or of as much of it as exists. Null if none does. */
export function locate(text, path) {
  const root = scan(text);
  let node = root;
  for (const [, index, key] of path.matchAll(/\[(\d+)\]|([^.[\]]+)/g)) {
    const child = index ? node.children?.[index] : memberOf(node, key);
    if (!child) break;
    node = child;
  }
  return node === root ? null : { start: node.keyStart ?? node.start, end: node.end };
}

function append(text, node, json) {
  const last = node.children.at(-1);
  if (!last) return text.slice(0, node.start + 1) + json + text.slice(node.start + 1);
  const start = last.keyStart ?? last.start;
  const indent = text.slice(text.slice(0, start).trimEnd().length, start);
  return `${text.slice(0, last.end)},${indent}${json}${text.slice(last.end)}`;
}

export function withField(text, key, value) {
  const root = scan(text);
  const old = memberOf(root, key);
  const json = JSON.stringify(value);
  return old ? text.slice(0, old.start) + json + text.slice(old.end) : append(text, root, `"${key}": ${json}`);
}

export function withMessage(text, message) {
  const messages = memberOf(scan(text), "messages");
  if (text[messages?.start] !== "[") return withField(text, "messages", [message]);
  return append(text, messages, format(JSON.stringify(message), Infinity));
}

/** Changes white space only. What fits in `width` stays on one line. */
export function format(text, width = LINE_WIDTH) {
  function write(node, indent) {
    const key = node.key === undefined ? "" : `${JSON.stringify(node.key)}: `;
    if (!node.children) return key + text.slice(node.start, node.end);
    const [opener, closer] = [text[node.start], text[node.end - 1]];
    const items = node.children.map((child) => write(child, `${indent}  `));
    const line = key + opener + items.join(", ") + closer;
    if (!items.length || indent.length + line.length <= width) return line;
    return `${key}${opener}\n${indent}  ${items.join(`,\n${indent}  `)}\n${indent}${closer}`;
  }
  return write(scan(text), "");
}
