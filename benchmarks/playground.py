"""How fast the playground answers at 100,000 tokens: python -m benchmarks.playground MODEL"""

import json
import shutil
import sys
from pydoc_data.topics import topics
from statistics import median

from playwright.sync_api import sync_playwright

from foreword import Frontend
from tests.serving import serving
from tests.wide.test_playground import QUIET, settle

TOKENS = 100_000
ROUNDS = 7
# Each script gives milliseconds, up to the frame that shows the result.
FRAME = "await new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
PASTE = f"""async (text) => {{
    const area = document.getElementById("text-a"), start = performance.now();
    area.value = text;
    area.dispatchEvent(new Event("input"));
    while (document.getElementById("result").ariaBusy === "true") {FRAME};
    return [performance.now() - start, performance.getEntriesByType("resource").at(-1).duration];
}}"""
TYPE = f"""async () => {{
    const area = document.getElementById("text-a"), at = area.value.indexOf(" the ", area.value.length / 2);
    area.focus();
    area.setSelectionRange(at, at);
    {FRAME};
    const start = performance.now();
    document.execCommand("insertText", false, "x");
    {FRAME};
    return performance.now() - start;
}}"""
SCROLL = f"""async () => {{
    const times = [];
    for (let step = 0; step < 200; step++) {{
        const start = performance.now();
        document.getElementById("tokens").scrollTop += 120;
        {FRAME};
        times.push(performance.now() - start);
    }}
    return times.sort((a, b) => a - b);
}}"""
JUMP = f"""async (key) => {{
    const start = performance.now();
    document.getElementById("tokens").dispatchEvent(new KeyboardEvent("keydown", {{ key }}));
    {FRAME};
    return performance.now() - start;
}}"""


def measure(page, text, count):
    size = len(text) // count + 1
    roles = ("user", "assistant")
    messages = [{"role": roles[n % 2], "content": text[n * size : (n + 1) * size]} for n in range(count)]
    requests = [json.dumps({"seed": seed, "messages": messages}, indent=2) for seed in range(ROUNDS)]
    pasted, fetched = zip(*(page.evaluate(PASTE, request) for request in requests), strict=True)
    jumps = [page.evaluate(JUMP, key) for key in ("End", "Home") * ROUNDS]
    frames = page.evaluate(SCROLL)
    keys = [page.evaluate(TYPE) for _ in range(ROUNDS)]
    settle(page)
    print(
        f"{count} messages, {page.text_content('#count')}: paste to tokens {median(pasted):.0f} ms "
        f"(/explain {median(fetched):.0f}), keystroke {median(keys):.0f}, jump {median(jumps):.0f}, "
        f"scroll frame {median(frames):.0f} (95th percentile {frames[189]:.0f})"
    )


def main(model):
    front = Frontend.load(model)
    text = front.decode(front.encode("".join(topics.values()) * 2)[:TOKENS])
    with serving(model, "--log-level", "off") as client, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        for count in (201, 1):
            page = browser.new_page(viewport={"width": 1280, "height": 800})
            page.goto(str(client.base_url))
            settle(page)
            measure(page, text, count)
            page.close()


if __name__ == "__main__":
    main(sys.argv[1])
