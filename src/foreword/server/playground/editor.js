// A request's text, with its error shown beside the field. A textarea cannot hold marks or tell where a character is,
// so a transparent copy of the text lies over it while there is something to point at.

import { button, make } from "./dom.js";
import { JsonError, format, locate } from "./json.js";

const MAX_MARKED = 240;

export class Editor {
  #root;
  #area;
  #overlay;
  #problem;
  #onChange;
  #error = null;

  constructor(root, onChange) {
    this.#root = root;
    this.#area = root.querySelector("textarea");
    this.#overlay = root.querySelector(".overlay");
    this.#problem = root.querySelector(".problem");
    this.#onChange = onChange;
    this.#area.addEventListener("input", () => {
      this.#overlay.replaceChildren();
      onChange({ typed: true });
    });
    this.#area.addEventListener("scroll", () => this.#follow());
    this.#area.addEventListener("keydown", ({ key }) => key === "Escape" && this.#overlay.replaceChildren());
    root.querySelector(".format").addEventListener("click", () => this.#format());
  }

  get text() {
    return this.#area.value;
  }

  set text(text) {
    this.#area.value = text;
    this.#overlay.replaceChildren();
    this.#onChange({ typed: false });
  }

  set locked(locked) {
    this.#area.readOnly = locked;
    for (const control of this.#root.querySelectorAll(".head :is(button, select)")) control.disabled = locked;
  }

  /** Takes a JsonError, an ApiError, or null once all is well. */
  report(error) {
    this.#error = error;
    this.#area.setAttribute("aria-invalid", Boolean(error));
    this.#overlay.replaceChildren();
    this.#problem.replaceChildren(error ? make("span", "", error.message) : "");
    const range = error && this.#rangeOf(error);
    if (!range) return;
    this.#mark(range, error.message);
    this.#problem.append(button("Go to it", () => this.#select(this.#rangeOf(error))));
    // Scrolling under someone's hands would lose their place.
    if (document.activeElement !== this.#area) this.#scrollToMark();
  }

  reveal(path) {
    this.#select(this.#find(path));
  }

  #format() {
    try {
      this.text = format(this.text);
    } catch (error) {
      if (!(error instanceof JsonError)) throw error;
      this.report(error);
    }
  }

  #find(path) {
    try {
      return locate(this.text, path);
    } catch (error) {
      if (error instanceof JsonError) return null;
      throw error;
    }
  }

  #rangeOf(error) {
    if (error instanceof JsonError) return { start: error.at, end: error.at + 1 };
    return error.param ? this.#find(error.param) : null;
  }

  #select(range) {
    if (!range) return;
    this.#area.setSelectionRange(range.start, range.end);
    this.#area.focus();
    this.#mark(range, "");
    this.#scrollToMark();
    this.#overlay.replaceChildren();
    if (this.#error) this.report(this.#error);
  }

  #mark({ start, end }, message) {
    const text = this.text;
    end = Math.min(end, start + MAX_MARKED);
    const mark = make("mark", "", text.slice(start, end));
    const callout = message && make("div", "callout", message);
    // What follows the mark decides where its last word wraps.
    this.#overlay.replaceChildren(make("div", "", text.slice(0, start), mark, callout, text.slice(end, end + MAX_MARKED)));
    this.#follow();
  }

  #scrollToMark() {
    this.#area.scrollTop = this.#overlay.querySelector("mark").offsetTop - this.#area.clientHeight / 3;
    this.#follow();
  }

  #follow() {
    this.#overlay.firstChild?.style.setProperty("translate", `0 ${-this.#area.scrollTop}px`);
  }
}
