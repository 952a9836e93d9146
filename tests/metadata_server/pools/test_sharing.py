from collections import Counter

from kvatlas_proto.v1.uplink_pb2 import Candidacies
from kvatlas_server.pools.sharing import Sharing

ENGINES = [f"gpu-{number}" for number in range(60)]


class Agents:
    """Each does as it is told, and attaches to an engine at once."""

    def __init__(self, *agents):
        self.sharing, self.now = Sharing(1_000), 0.0
        self.states = {}
        for agent in agents:
            self.join(agent)

    def join(self, agent, engines=ENGINES, **state):
        self.states[agent] = {name: {"exact": True} | state for name in engines}
        self.settle()

    def settle(self, silent=()):
        for _ in range(5):
            self.now += 1
            self.sharing.notice_silence(self.now)
            for agent in self.states.keys() - silent:
                self._take_turn(agent)

    def _take_turn(self, agent):
        states = self.states[agent]
        said = {n: state if state.get("attached") else {} for n, state in states.items()}
        self.sharing.stand(agent, Candidacies(agent_id=agent, engines=said))
        duties = self.sharing.heard(agent, self.now)
        for name, state in states.items():
            state |= {"attached": name not in duties.leave, "reporting": name in duties.report}

    def having(self, flag, agents=None):
        pairs = (
            (a, n) for a in agents or self.states for n, s in self.states[a].items() if s[flag]
        )
        return sorted(pairs, key=lambda pair: ENGINES.index(pair[1]))


def test_two_agents_mirror_each_engine_and_one_reports_it():
    agents = Agents(1, 2, 3, 4)
    assert [name for _, name in agents.having("reporting")] == ENGINES
    assert set(Counter(name for _, name in agents.having("attached")).values()) == {2}
    assert min(Counter(agent for agent, _ in agents.having("reporting")).values()) >= 8


def test_a_silent_agents_engines_go_to_those_that_mirror_them_already():
    agents = Agents(1, 2, 3)
    mirrored = set(agents.having("attached"))
    agents.settle(silent={1})
    reported = agents.having("reporting", [2, 3])
    assert [name for _, name in reported] == ENGINES and set(reported) <= mirrored


def test_a_newcomer_takes_over_neither_with_a_worse_mirror_nor_from_a_stale_node():
    for first, second in (({}, {"exact": False}), ({"stale": True}, {})):
        agents = Agents()
        agents.join(1, **first)
        agents.join(2, **second)
        assert agents.having("reporting") == [(1, name) for name in ENGINES]


def test_an_engine_goes_only_to_an_agent_that_lists_it():
    agents = Agents()
    for agent in (1, 2, 3):
        agents.join(agent, ENGINES[agent::3])
    assert all(name in ENGINES[agent::3] for agent, name in agents.having("reporting"))
    assert len(agents.having("reporting")) == len(ENGINES) - 1
