"""The built-in workloads again, sized for an 8B model on one H100: about 490,000 KV tokens."""

from collections.abc import Callable
from dataclasses import replace

from kvgate_loadtest.workloads.draws import AgentShape, Draws, closed_loop
from kvgate_loadtest.workloads.model import Conversation

_AGENT = AgentShape(2000, 15_000, 5, observation=400, answer=60, pause_seconds=(0.2, 1.5))


def _light(draws: Draws) -> list[Conversation]:
    """8 chats a second for 12 s, with no output limit."""
    return [
        replace(chat, turns=(replace(chat.turns[0], max_tokens=None),))
        for chat in draws.chats(8, (0, 12), prompt=900, answer=130)
    ]


def _overload(draws: Draws) -> list[Conversation]:
    """55 chats a second for 30 s."""
    return draws.chats(55, (0, 30), prompt=900, answer=130)


def _closed(draws: Draws) -> list[Conversation]:
    """256 workers share 520 jobs."""
    jobs = [draws.question(900, 200) for _ in range(draws.count(520))]
    return closed_loop(jobs, draws.count(256))


def _reasoning(draws: Draws) -> list[Conversation]:
    """600 requests at once, with long answers."""
    return draws.flood(600, prompt=500, answer=900)


def _documents(draws: Draws) -> list[Conversation]:
    """4 questions on each of 90 documents of 10,000 tokens, shuffled."""
    return draws.documents(90, 10_000, num_questions=4)


def _agents(draws: Draws) -> list[Conversation]:
    """44 agents with 5 turns each, and pauses for their tools."""
    return draws.agents("batch", 44, 0, _AGENT)


def _neighbour(draws: Draws) -> list[Conversation]:
    """Chats beside a batch of 100 long documents."""
    flood = draws.flood(100, prompt=6000, answer=150)
    return flood + draws.chats(3, (1, 20), prompt=700, answer=100)


def _platform(draws: Draws) -> list[Conversation]:
    """Four tenants: a batch with long answers starts, then 20 agents, then chat and RAG."""
    batch, rag = draws.long_answers(560), draws.rag(64, (8, 40), 8, 8000)
    agents = draws.agents("agents", 20, 4, _AGENT)
    return batch + rag + agents + draws.chats(3, (8, 40), prompt=700, answer=100)


def _long_prompts(draws: Draws) -> list[Conversation]:
    """Two prompts of 100,000 tokens among chats."""
    long = draws.long_prompts((2, 14), 100_000, answer=100, max_tokens=draws.sizes.max_tokens)
    return long + draws.chats(5, (0, 24), prompt=900, answer=200)


WORKLOADS: dict[str, Callable[[Draws], list[Conversation]]] = {
    "h100_light": _light,
    "h100_overload": _overload,
    "h100_closed": _closed,
    "h100_reasoning": _reasoning,
    "h100_documents": _documents,
    "h100_agents": _agents,
    "h100_neighbour": _neighbour,
    "h100_platform": _platform,
    "h100_long_prompts": _long_prompts,
}
