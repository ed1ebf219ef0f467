// A prompt as coloured tokens. It is cut into blocks, and only those near the viewport hold elements.

import { byId, fill, make, number } from "./dom.js";

// A block ends at the first line break past the smaller size, so that its edges do not show.
const BLOCK_TOKENS = 150;
const MAX_BLOCK_TOKENS = 1000;
// For guessing the height of a block that has not been drawn, in pixels.
const LINE_HEIGHT = 22;
const CHARACTER_WIDTH = 7.8;
const INVISIBLE = /([\x00-\x08\x0a-\x1f\x7f-\x9f\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff])/;

const tip = byId("tip");
const codePoint = (character) => character.charCodeAt(0).toString(16).toUpperCase().padStart(4, "0");

/** The text, with a visible sign for each character that has no shape. */
function signed(text) {
  return text.split(INVISIBLE).map((piece, index) => {
    if (index % 2 === 0) return piece;
    const sign = make("span", piece === "\n" ? "break" : "unseen", piece);
    sign.dataset.sign = piece === "\n" ? "↵" : `U+${codePoint(piece)}`;
    return sign;
  });
}

export class TokenView {
  #root;
  #observer;
  #onChoose;
  #prompt = null;
  #blocks = new Map();
  #cursor = 0;
  #parting = null;

  /** `onChoose` takes the source of a token that was clicked. */
  constructor(root, onChoose) {
    this.#root = root;
    this.#onChoose = onChoose;
    const update = ({ target, isIntersecting }) => (isIntersecting ? this.#draw(target) : this.#erase(target));
    this.#observer = new IntersectionObserver((entries) => entries.forEach(update), { root, rootMargin: "400px 0px" });
    root.addEventListener("mouseover", ({ target }) => this.#describe(target.closest(".token")));
    root.addEventListener("mouseleave", () => this.#describe(null));
    root.addEventListener("wheel", () => this.#describe(null), { passive: true });
    root.addEventListener("blur", () => this.#describe(null));
    root.addEventListener("keydown", (event) => this.#press(event));
    root.addEventListener("click", ({ target }) => {
      const token = target.closest(".token");
      if (!token || !getSelection().isCollapsed) return;
      this.#point(Number(token.dataset.index));
      this.#choose();
    });
  }

  /** `parting` is the first token that another prompt does not share. */
  show(prompt, parting = null) {
    const place = this.#place();
    this.#prompt = prompt;
    this.#parting = parting;
    this.#cursor = Math.max(0, Math.min(parting ?? this.#cursor, (prompt?.length ?? 0) - 1));
    this.#observer.disconnect();
    this.#blocks = new Map(prompt ? this.#cut(prompt.token_texts) : []);
    this.#describe(null);
    fill(this.#root, this.#blocks.keys());
    if (parting === null) this.#returnTo(place);
    else this.#scrollTo(this.#point(this.#cursor), true);
    for (const block of this.#blocks.keys()) this.#observer.observe(block);
  }

  goTo(index, centred = true) {
    if (!this.#prompt?.length || index === undefined) return;
    this.#root.focus();
    const token = this.#point(Math.max(0, Math.min(index, this.#prompt.length - 1)));
    this.#scrollTo(token, centred);
    this.#describe(token);
  }

  *#cut(texts) {
    const columns = Math.max(20, ((this.#root.clientWidth || innerWidth / 2) - 32) / CHARACTER_WIDTH);
    let [start, lines, column] = [0, 0, 0];
    for (let end = 1; end <= texts.length; end++) {
      const text = texts[end - 1];
      const isBreak = text.endsWith("\n");
      column += text.length;
      if (isBreak || column > columns) [lines, column] = [lines + 1, isBreak ? 0 : text.length];
      if (end < texts.length && end - start < (isBreak ? BLOCK_TOKENS : MAX_BLOCK_TOKENS)) continue;
      const block = make("div");
      block.style.height = `${(lines + (column > 0)) * LINE_HEIGHT}px`;
      yield [block, { start, end }];
      [start, lines, column] = [end, 0, 0];
    }
  }

  #draw(block) {
    if (block.firstChild || !this.#blocks.has(block)) return;
    const { start, end } = this.#blocks.get(block);
    const { token_texts: texts, assistant_mask: mask, origins, spanAt } = this.#prompt;
    for (let index = start; index < end; index++) {
      const token = make("span", `token ${origins[spanAt[index]]}`, ...signed(texts[index]));
      token.dataset.index = index;
      if (mask?.[index]) token.classList.add("masked");
      if (index === this.#cursor) token.classList.add("cursor");
      if (index === this.#parting) token.classList.add("parting");
      if (this.#parting !== null && index < this.#parting) token.classList.add("shared");
      block.append(token);
    }
    block.style.height = "";
  }

  #erase(block) {
    // In a hidden tab there is no height to keep.
    if (!block.firstChild || !block.offsetHeight) return;
    block.style.height = `${block.offsetHeight}px`;
    block.replaceChildren();
  }

  /** The top block, and how far into it the view starts. A count of pixels alone would drift with guessed heights. */
  #place() {
    const { scrollTop } = this.#root;
    const index = Math.max(0, [...this.#blocks.keys()].findIndex((it) => it.offsetTop + it.offsetHeight > scrollTop));
    return { index, offset: scrollTop && scrollTop - this.#root.children[index].offsetTop };
  }

  /** Draws at once what the observer would draw a frame later, which flickers. */
  #returnTo({ index, offset }) {
    const top = this.#root.children[index];
    if (!top) return;
    const bottom = () => top.offsetTop + offset + this.#root.clientHeight;
    for (let block = top.previousSibling ?? top; block && block.offsetTop < bottom(); block = block.nextSibling) {
      this.#draw(block);
    }
    this.#root.scrollTop = index || offset ? top.offsetTop + offset : 0;
  }

  #point(index) {
    this.#root.querySelector(".cursor")?.classList.remove("cursor");
    this.#cursor = index;
    for (const [block, { start, end }] of this.#blocks) {
      if (index >= end) continue;
      // The block above is drawn too, or its true height would move the token later.
      this.#draw(block.previousSibling ?? block);
      this.#draw(block);
      block.children[index - start].classList.add("cursor");
      return block.children[index - start];
    }
  }

  #scrollTo(token, centred) {
    if (!token) return;
    const { scrollTop, clientHeight } = this.#root;
    const isSeen = token.offsetTop >= scrollTop && token.offsetTop + LINE_HEIGHT <= scrollTop + clientHeight;
    if (centred || !isSeen) this.#root.scrollTop = token.offsetTop - clientHeight / 2;
  }

  #press(event) {
    if (!this.#prompt?.length || event.altKey || event.metaKey) return;
    const { spans, spanAt, length } = this.#prompt;
    const at = this.#cursor;
    const target = {
      ArrowLeft: at - 1,
      ArrowRight: at + 1,
      ArrowUp: spans[spanAt[Math.max(0, at - 1)]].start,
      ArrowDown: spans[spanAt[at]].end,
      Home: 0,
      End: length - 1,
    }[event.key];
    if (event.key === "Escape") this.#describe(null);
    if (target === undefined && event.key !== "Enter") return;
    event.preventDefault();
    if (target === undefined) this.#choose();
    else this.goTo(target, false);
  }

  #choose() {
    const { source } = this.#prompt.spans[this.#prompt.spanAt[this.#cursor]];
    if (source !== "template") this.#onChoose(source);
  }

  #describe(token) {
    if (!token) return tip.replaceChildren();
    const index = Number(token.dataset.index);
    const { token_ids: ids, token_texts: texts, assistant_mask: mask, spans, spanAt } = this.#prompt;
    tip.replaceChildren(
      make("div", "", make("strong", "", `id ${ids[index]}`), " ", make("code", "", JSON.stringify(texts[index]))),
      make("div", "", spans[spanAt[index]].source),
      make("div", "quiet", `position ${number(index)}${mask?.[index] ? ", in the assistant mask" : ""}`),
    );
    const { left, top, bottom } = token.getClientRects()[0];
    const fitsBelow = bottom + tip.offsetHeight + 12 < innerHeight;
    tip.style.left = `${Math.max(4, Math.min(left, innerWidth - tip.offsetWidth - 12))}px`;
    tip.style.top = `${fitsBelow ? bottom + 6 : top - tip.offsetHeight - 6}px`;
  }
}
