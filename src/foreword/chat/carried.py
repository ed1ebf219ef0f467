"""What a turn takes over from the one before it, when the two share messages or tools (`protocol/histories.py`)."""

from foreword.chat.content import Placer
from foreword.chat.messages import Conversation
from foreword.chat.precedents import Surroundings
from foreword.chat.tools import fit_tools
from foreword.chat.traits import Traits
from foreword.protocol.histories import Shared
from foreword.protocol.requests import JsonObject
from foreword.template import LoopMemory

_LEADING = 3  # a template may take this many messages, less one, off the list before it loops


def over_messages(messages: list[JsonObject], memory: LoopMemory) -> dict[int, LoopMemory]:
    return dict.fromkeys(map(id, messages[:_LEADING]), memory)


class CarriedTurn:
    """A conversation as one template needs it, with room for what rendering it leaves behind."""

    __slots__ = ("conversation", "disguised", "disguised_loops", "loops", "size", "surroundings")

    def __init__(self, messages: Shared, traits: Traits, place: Placer) -> None:
        known: dict[int, CarriedTurn] = messages.made or {}
        earlier = known.get(id(traits))
        self.conversation: Conversation = Conversation(
            messages, traits, place, earlier.conversation if earlier else None
        )
        self.loops: LoopMemory = LoopMemory(earlier.loops if earlier else None, messages.size)
        self.surroundings: Surroundings = Surroundings(
            self.conversation.shapes, earlier.surroundings if earlier else None
        )
        self.disguised: list[JsonObject] = earlier.disguised if earlier else []
        """The first messages as the guard has disguised them, if it had to."""
        self.disguised_loops: LoopMemory | None = earlier.disguised_loops if earlier else None
        self.size = messages.size
        # A template has two sets of traits at most. Each entry keeps its own alive, so no id is used again.
        other = [entry for entry in known.items() if entry[1] is not earlier][-1:]
        messages.made = dict([*other, (id(traits), self)])


class CarriedTools:
    """Tools as one template needs them, checked once."""

    __slots__ = ("fitted", "loops", "traits")

    def __init__(self, tools: Shared, traits: Traits) -> None:
        earlier = tools.made if tools.made and tools.made.traits is traits else None
        self.traits = traits
        self.fitted: list[JsonObject] = earlier.fitted if earlier else fit_tools(list(tools), traits)
        self.loops: LoopMemory = LoopMemory(earlier.loops if earlier else None, tools.size)
