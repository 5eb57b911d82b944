"""The built-in workloads. By default these are scaled to the rig's 65,536-token cache."""

from collections.abc import Callable
from dataclasses import replace

from kvgate_loadtest.workloads import h100
from kvgate_loadtest.workloads.draws import AgentShape, Draws, batch_job, chat_job
from kvgate_loadtest.workloads.model import UNSCALED, Conversation, Sizes, Turn

_AGENT = AgentShape(500, 4000, 8, observation=200, answer=30, pause_seconds=(0.1, 0.6))


def _light(draws: Draws) -> list[Conversation]:
    """3 chats a second for 30 s, with no output limit."""
    return [
        replace(chat, turns=(replace(chat.turns[0], max_tokens=None),))
        for chat in draws.chats(3, (0, 30), prompt=900, answer=130)
    ]


def _overload(draws: Draws) -> list[Conversation]:
    """16 chats a second for 60 s."""
    return draws.chats(16, (0, 60), prompt=900, answer=130)


def _shifting(draws: Draws) -> list[Conversation]:
    """Overload in three phases: ordinary chats, long prompts, long answers."""
    return (
        draws.chats(16, (0, 25), prompt=900, answer=130)
        + draws.chats(4, (25, 50), prompt=4500, answer=60)
        + draws.chats(6, (50, 75), prompt=700, answer=600)
    )


def _neighbour(draws: Draws) -> list[Conversation]:
    """A batch tenant sends 200 requests at once while a chat tenant keeps working."""
    flood = draws.flood(200, prompt=1500, answer=250)
    return flood + draws.chats(1.5, (2, 45), prompt=700, answer=100)


def _reasoning(draws: Draws) -> list[Conversation]:
    """150 requests at once, with long answers."""
    return draws.flood(150, prompt=500, answer=900)


def _documents(draws: Draws) -> list[Conversation]:
    """8 questions on each of 40 long documents, shuffled."""
    return draws.documents(40, 5000, num_questions=8)


def _agents(draws: Draws) -> list[Conversation]:
    """36 agents with 8 turns each, and pauses for their tools."""
    return draws.agents("batch", 36, 0, _AGENT)


def _platform(draws: Draws) -> list[Conversation]:
    """Four tenants: a batch with long answers starts, then 16 agents, then chat and RAG."""
    batch, rag = draws.long_answers(140), draws.rag(35, (15, 65), 5, 3000)
    agents = draws.agents("agents", 16, 5, _AGENT)
    return batch + rag + agents + draws.chats(1, (15, 65), prompt=700, answer=100)


def _closed(draws: Draws) -> list[Conversation]:
    """A script with 160 workers."""
    return draws.loop(160)


def _ramped(draws: Draws) -> list[Conversation]:
    """The same, with its workers starting over 15 s."""
    return draws.loop(160, ramp_seconds=15)


def _gather(draws: Draws) -> list[Conversation]:
    """The same jobs, all at once."""
    return draws.loop(400)


def _colleagues(draws: Draws) -> list[Conversation]:
    """One person's script, and ten other people's chats, under one key."""
    arrivals = sorted(draws.random.uniform(3, 40) for _ in range(draws.count(40)))
    script = [replace(job, user="script", label="script") for job in draws.loop(160)]
    return script + [
        Conversation(
            "agents", at * draws.sizes.duration, (draws.question(700, 100),), user=f"u{index % 10}"
        )
        for index, at in enumerate(arrivals)
    ]


def _long_prompts(draws: Draws) -> list[Conversation]:
    """Three prompts of 40,000 tokens among chats."""
    long = draws.long_prompts((3, 18, 33), 40_000, answer=50, max_tokens=None)
    return long + draws.chats(1.5, (0, 45), prompt=700, answer=100)


def _summaries(draws: Draws) -> list[Conversation]:
    """60 long prompts at once, which a sliding-window model holds cheaply."""
    return [
        batch_job(0, draws.turn(draws.span(draws.length(3000, sigma=0.3)), median_answer=500))
        for _ in range(draws.count(60))
    ]


def _long_batch(draws: Draws) -> list[Conversation]:
    turns = (
        Turn(
            (draws.span(draws.length(500)),),
            draws.answer(draws.length(1500, 0.3)),
            draws.sizes.max_tokens,
        )
        for _ in range(draws.count(70))
    )
    return [batch_job(0, turn) for turn in turns]


def _surge(draws: Draws) -> list[Conversation]:
    """Long batch answers have filled the cache when 16 people each send a document, twice."""
    starts = [at * draws.sizes.duration for at in (25, 70) for _ in range(draws.count(16))]
    return _long_batch(draws) + [
        chat_job("chat", at + draws.random.uniform(0, 2), draws.question(1500, 100))
        for at in starts
    ]


def _latecomers(draws: Draws) -> list[Conversation]:
    """The same batch, and after 25 s a standard tenant with 12 large prompts."""
    return _long_batch(draws) + [
        Conversation("agents", 25 * draws.sizes.duration, (draws.question(3000, 100),))
        for _ in range(draws.count(12))
    ]


RIG_WORKLOADS: dict[str, Callable[[Draws], list[Conversation]]] = {
    "light": _light,
    "overload": _overload,
    "shifting": _shifting,
    "neighbour": _neighbour,
    "reasoning": _reasoning,
    "documents": _documents,
    "agents": _agents,
    "platform": _platform,
    "closed": _closed,
    "ramped": _ramped,
    "gather": _gather,
    "colleagues": _colleagues,
    "long_prompts": _long_prompts,
    "summaries": _summaries,
    "surge": _surge,
    "latecomers": _latecomers,
}
WORKLOADS = RIG_WORKLOADS | h100.WORKLOADS


def build(name: str, *, seed: int = 1, sizes: Sizes = UNSCALED) -> list[Conversation]:
    """The same arguments always give the same conversations, not sorted by time."""
    if name not in WORKLOADS:
        raise ValueError(f"no workload is named {name!r}; choose from {', '.join(WORKLOADS)}")
    return WORKLOADS[name](Draws(seed, sizes))
