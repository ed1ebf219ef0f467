"""Seeded requests with awkward values, in which every text holds a marker that shows whether it was rendered."""

import random

from tests.models import assistant, call, result, system, text_parts, user

_TEXTS = [
    "",
    " ",
    "\n",
    "  two\n\nlines \t",
    "é e\u0301 ﬁ İß",
    "日本語🙂",
    "\"q\" 'a' \\ & < >",
    "\x00\x1f\x7f\u2028",
    "{{ x }}",
]
_NUMBERS = [0, -1, 1e-05, 1e-7, 0.0001, 1e16, 1.5e300, -0.0, 1.0, 10**30, 0.1 + 0.2, 123456789012345680.0]


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.count = 0
        self.essential = []

    def text(self, essential=True):
        self.count += 1
        marker = f"zq{self.count}qz"
        if essential:
            self.essential.append(marker)
        return self.random.choice(_TEXTS) + marker + self.random.choice(_TEXTS)

    def value(self, depth=0):
        kinds = [_NUMBERS, _TEXTS, [True, False, None, [], {}]]
        if depth < 2:
            kinds += [[[self.value(depth + 1) for _ in range(2)]], [{"z": self.value(depth + 1), "a": self.value(2)}]]
        return self.random.choice(self.random.choice(kinds))

    def schema(self, depth=0):
        kind = self.random.choice(["string", "number", "object", "array"] if depth < 2 else ["string", "number"])
        schema = {"type": "object" if depth == 0 else kind, "description": self.random.choice(_TEXTS)}
        if schema["type"] == "object":
            schema |= {"properties": {key: self.schema(depth + 1) for key in ("z", "a", "é")}, "required": ["z"]}
        elif kind == "array":
            schema["items"] = self.schema(depth + 1)
        elif kind == "number":
            schema |= {"minimum": self.random.choice(_NUMBERS), "default": self.random.choice(_NUMBERS)}
        elif self.random.random() < 0.4:
            schema["enum"] = self.random.sample(_TEXTS, 2)
        return schema

    def content(self, as_parts):
        return text_parts(*(self.text() for _ in range(self.random.choice([1, 1, 2])))) if as_parts else self.text()

    def request(self):
        chance = self.random.random
        as_parts, request, names = chance() < 0.25, {}, []
        if chance() < 0.5:
            names = [self.identifier() for _ in range(self.random.choice([1, 2]))]
            functions = [{"name": n, "description": self.text(), "parameters": self.schema()} for n in names]
            request["tools"] = [{"type": "function", "function": function} for function in functions]
        messages = [system(self.content(as_parts))] if chance() < 0.5 else []
        for _ in range(self.random.choice([0, 1, 2])):
            messages.append(user(self.content(as_parts), **({"name": "ann"} if chance() < 0.1 else {})))
            if names and chance() < 0.7:
                messages += self.exchange(names, as_parts)
            reasoning = {self.random.choice(["reasoning", "reasoning_content"]): self.text(False)}
            content = "" if chance() < 0.1 else self.content(as_parts)
            messages.append(assistant(content, **(reasoning if chance() < 0.3 else {})))
        ending = chance()
        messages.append(user(self.content(as_parts)))
        if names and ending < 0.4:
            messages += self.exchange(names, as_parts)
        elif ending > 0.8:
            messages.append(assistant(self.content(as_parts)))
            request |= {"add_generation_prompt": False, "continue_final_message": ending > 0.9}
        if chance() < 0.3:
            request["chat_template_kwargs"] = dict.fromkeys(["enable_thinking", "thinking"], chance() < 0.5)
        return {"messages": messages, **request}

    def identifier(self):
        self.text()
        return self.essential[-1]

    def exchange(self, names, as_parts):
        calls = [
            call({"z": self.text(), "a": self.value()}, self.random.choice(names), f"id{self.count:07}")
            for _ in range(self.random.choice([1, 1, 2]))
        ]
        content = self.random.choice([None, "", self.text(False)])
        return [assistant(content, tool_calls=calls), *(result(self.content(as_parts), it["id"]) for it in calls)]


def generated(seed):
    """A request, and the markers that a whole render shows."""
    generator = Generator(seed)
    return generator.request(), generator.essential
