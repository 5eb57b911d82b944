"""Filler text of a known length: common words, each one token after a space in most tokenizers."""

import random

_COMMON = """
about above across after again against air all along also always among and animal another answer
any area around back because before began being below best better between big bird black blue boat
body book both box boy bring build call came car carry change children city class clear close cold
color come common could country course cut dark day deep did different dog door down draw during
each early earth east end enough even ever every example eye face fall family far farm fast father
feel feet few field find fire first fish five food form found four friend from front full game girl
give good great green ground group grow half hand hard head hear heat help here high hold home horse
hour house idea important island just keep kind king know land large last late learn leave left
letter life light line list little live long look low made main make many map mark mean might mind
money moon more morning most mother mountain move much music must name near need never new next
night north note number often old once only open order other over own page paper part pass people
picture piece place plan plant play point power problem product question rain read real red rest
right river road rock room round rule run said same school sea second seem several ship short show
side simple since small song sound south space stand star start state still stop story street strong
study sun table take talk tell test thing think three through time today together top town travel
tree true turn under until voice walk warm watch water week west while white whole wind winter with
wood word work world write year young
"""
WORDS = tuple(f" {word}" for word in _COMMON.split())


def filler(seed: str, num_tokens: int) -> str:
    """For one seed, a shorter text is a prefix of a longer one."""
    return "".join(random.Random(seed).choices(WORDS, k=num_tokens))
