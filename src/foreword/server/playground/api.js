// Calls to the server that served the page.

// Held in memory only, so that nothing else on this origin can read it later.
let authorization = {};

export class ApiError extends Error {
  /** `status` is 0 if there was no answer. */
  constructor(message, status, param = null) {
    super(message);
    this.status = status;
    this.param = param;
  }
}

export function useKey(key) {
  // A header holds bytes, and the server compares them with the key in UTF-8.
  authorization = { authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` };
}

async function send(path, body, signal) {
  const headers = { ...authorization, "content-type": "application/json" };
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal }).catch((error) => {
    throw signal?.aborted ? error : new ApiError("The server does not answer. Is it still running?", 0);
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new ApiError(error?.message ?? `The server answered with status ${response.status}.`, response.status, error?.param);
}

export async function call(path, body, signal) {
  return (await send(path, body, signal)).json();
}

/** The chunks of a stream of server-sent events. */
export async function* stream(path, body, signal) {
  const reader = (await send(path, body, signal)).body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new ApiError("The connection closed before the reply ended.", 0);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((it) => it.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new ApiError(chunk.error.message, chunk.error.code, chunk.error.param);
      yield chunk;
    }
  }
}
