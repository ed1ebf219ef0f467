// A tab list, with the arrow keys that its role promises.

import { byId } from "./dom.js";

export class Tabs {
  #tabs;
  #onSelect;
  current = null;

  constructor(list, onSelect) {
    this.#tabs = [...list.children];
    this.#onSelect = onSelect;
    const nameOf = (tab) => tab.id.replace("tab-", "");
    this.#tabs.forEach((tab, index) => {
      tab.addEventListener("click", () => this.select(nameOf(tab)));
      tab.addEventListener("keydown", (event) => {
        const target = { ArrowLeft: index - 1, ArrowRight: (index + 1) % this.#tabs.length, Home: 0, End: -1 }[event.key];
        if (target === undefined) return;
        event.preventDefault();
        this.#tabs.at(target).focus();
        this.select(nameOf(this.#tabs.at(target)));
      });
    });
  }

  select(name) {
    if (name === this.current) return;
    this.current = name;
    for (const tab of this.#tabs) {
      const isSelected = tab.id === `tab-${name}`;
      tab.setAttribute("aria-selected", isSelected);
      tab.tabIndex = isSelected ? 0 : -1;
      byId(tab.getAttribute("aria-controls")).hidden = !isSelected;
    }
    this.#onSelect(name);
  }
}
