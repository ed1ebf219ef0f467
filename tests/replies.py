"""Feeding replies, and a tokenizer for a format whose real one is not at hand."""

import json

import tokenizers

from foreword import Frontend
from foreword.reply.events import collect
from tests.models import definition, write_model


def load_with_tokens(folder, template, tokens, special=(), eos="</s>", **options):
    tokenizer = tokenizers.Tokenizer.from_str(definition("byte_level"))
    spec = json.loads(tokenizer.to_str())
    spec["added_tokens"] = spec["added_tokens"][:3]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    tokenizer.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in tokens])
    tokenizer.add_special_tokens([*special, eos])
    config = {"bos_token": "<s>", "eos_token": eos, "chat_template": template, **options.pop("config", {})}
    write_model(folder, tokenizer=json.loads(tokenizer.to_str()), tokenizer_config=config, config={})
    return Frontend.load(folder, **options)


def ids_of(front, text):
    return front.encode(text, add_special_tokens=False).tolist()


def spelled(front, text):
    """Ids that spell the text with ordinary tokens."""
    return [id for character in text for id in ids_of(front, character)]


def read(front, prompt, batches, reason="stop", resume=False, **options):
    reply, events = front.reply(prompt, **options), []
    for batch in batches:
        events += reply.feed(batch)
        if resume:
            reply = front.reply(prompt, state=reply.state(), **options)
    return events + reply.finish(reason)


def summary(events):
    whole = collect(events)
    return whole.reasoning, whole.content, [(call.name, json.loads(call.arguments)) for call in whole.tool_calls]


def one_by_one(ids):
    return [[id] for id in ids]
