"""Leader election among writers that share only a directory with read-after-write listings.

Object stores cannot rename, and not every server or client has conditional writes. This protocol
needs neither, and no lock that a dead writer could keep: each round is an adopt-commit. Its file
names must stay the same between releases.
"""

from itertools import count

from spark_cf.files import Location

_NO_VALUE = "nobody"


def elect_winner(vote_directory: Location, candidate: str) -> str:
    """Propose `candidate`, and return the winner, which is the same for every caller."""

    def write_vote(phase: str, value: str) -> set[str]:
        """Return every value that has a vote in `phase`."""
        (vote_directory / f"{phase}.{value}").write_bytes(b"")
        votes = (entry.location.name.partition(".") for entry in vote_directory.list_entries())
        return {value} | {vote for vote_phase, _, vote in votes if vote_phase == phase}

    for round_index in count():
        # Of two writers that write and then list, one sees the other. So only one is accepted.
        proposed = write_vote(f"{round_index}-proposed", candidate)
        accepted = write_vote(
            f"{round_index}-backed", candidate if len(proposed) == 1 else _NO_VALUE
        )
        if accepted == {candidate}:  # every other writer sees this vote, and adopts it
            break
        candidate = min(accepted - {_NO_VALUE} or proposed)
    return candidate
