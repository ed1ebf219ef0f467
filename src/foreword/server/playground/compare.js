// Where two prompts part.

import { byId, make, tokenCount } from "./dom.js";
import { TokenView } from "./tokens.js";

export class Comparison {
  #views = {};

  constructor(editors) {
    for (const side of ["a", "b"]) {
      this.#views[side] = new TokenView(byId(`tokens-${side}`), (source) => editors[side].reveal(source));
    }
  }

  show(prompts, diff) {
    const shared = tokenCount(diff.common_tokens);
    byId("verdict").textContent = diff.equal ? `The same ${shared}` : `${shared} in common`;
    byId("reason").textContent = diff.reason ?? "";
    for (const [side, view] of Object.entries(this.#views)) {
      const { length, token_id: id, text, source } = diff[side];
      const code = (it) => make("code", "", it);
      const next = id === null ? [", and ends there"] : [", goes on with ", code(JSON.stringify(text)), ` (id ${id}) from `, code(source)];
      byId(`side-${side}`).replaceChildren(make("b", "", side.toUpperCase()), ` has ${tokenCount(length)}`, ...(diff.equal ? [] : next));
      view.show(prompts[side], diff.equal ? null : diff.common_tokens);
    }
  }

  clear(why) {
    byId("verdict").textContent = "Nothing to compare";
    byId("reason").textContent = why;
    for (const [side, view] of Object.entries(this.#views)) {
      byId(`side-${side}`).replaceChildren();
      view.show(null);
    }
  }
}
