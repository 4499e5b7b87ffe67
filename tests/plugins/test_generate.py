"""The plug-in for `generate`, on the CPU, where reads are made to arrive some steps late."""

import functools
import time
import weakref

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from generate_cases import CASES, EVERYTHING, Streamer, describe, generate, model_of, prompt_of  # noqa: E402


@functools.cache
def native(name):
    return describe(CASES[name]("cpu"))


class Link:
    """A read arrives once `lag` more were started, or once somebody has waited for it."""

    def __init__(self, lag):
        self.lag, self.reads, self.arrived, self.waits = lag, 0, 0, 0

    def start(self, tensor):
        self.reads += 1
        self.arrived = max(self.arrived, self.reads - self.lag)
        return Read(self, tensor.clone())

    def sleep(self, _seconds):
        self.arrived += 1


class Read:
    def __init__(self, link, value):
        self.link, self.number, self._value, self.started = link, link.reads, value, time.monotonic()

    @property
    def value(self):
        assert self.has_arrived()
        return self._value

    def has_arrived(self):
        return self.number <= self.link.arrived

    def wait(self):
        self.link.waits += not self.has_arrived()
        self.link.arrived = max(self.link.arrived, self.number)


@pytest.fixture
def relax(plugin, monkeypatch):
    def start(lag):
        link, utils = Link(lag), transformers.generation.utils
        for owner, name in [
            (utils, "StopCheck"),
            *((utils.GenerationMixin, n) for n in ("_sample", "_prepare_special_tokens")),
        ]:
            monkeypatch.setattr(owner, name, getattr(owner, name))
        monkeypatch.setattr(plugin("late_read"), "is_remote", lambda device: True)
        monkeypatch.setattr(plugin("late_read"), "generator_of", lambda device: torch.default_generator)
        monkeypatch.setattr(plugin("late_read"), "LateRead", link.start)
        monkeypatch.setattr(plugin("late_stop").time, "sleep", link.sleep)
        monkeypatch.setattr(plugin("generate"), "_given_padding", weakref.WeakSet())
        plugin("generate").install()
        return link

    return start


@pytest.mark.parametrize("lag", [0, 1, 5, 100])
@pytest.mark.parametrize("name", CASES)
def test_a_program_sees_what_it_would_natively(relax, capsys, name, lag):
    expected, link = native(name), relax(lag)
    assert describe(CASES[name]("cpu")) == expected
    assert link.reads > 0 and "outboard" not in capsys.readouterr().err


def count_steps(model, monkeypatch):
    steps, prepare = [], model.prepare_inputs_for_generation
    counted = functools.wraps(prepare)(lambda *args, **kwargs: steps.append(1) or prepare(*args, **kwargs))
    monkeypatch.setattr(model, "prepare_inputs_for_generation", counted, raising=False)
    return steps


def test_it_runs_ahead_but_not_far_and_streams_meanwhile(relax, monkeypatch):
    relax(5)
    steps, seen_at = count_steps(model_of("llama", "cpu"), monkeypatch), []
    streamer = Streamer()
    streamer.put = lambda tokens: seen_at.append(len(steps))
    generate(model_of("llama", "cpu"), prompt_of("cpu"), streamer=streamer, eos_token_id=None)
    leads = [step - number for number, step in enumerate(seen_at)][1:]
    assert len(leads) == 40 and leads[0] == max(leads) == 5


def test_a_lead_is_bounded_if_nothing_arrives(relax, monkeypatch):
    relax(1000)
    steps = count_steps(model_of("llama", "cpu"), monkeypatch)
    generate(model_of("llama", "cpu"), prompt_of("cpu"), eos_token_id=list(range(48)))
    assert len(steps) == 9


def test_steps_that_cannot_end_read_nothing(relax):
    link = relax(0)
    CASES["fixed_length"]("cpu")
    assert (link.reads, link.waits) == (1, 0)


def test_the_copy_of_a_mask_answers_until_the_mask_may_have_changed(plugin):
    def all_ones(mask):
        return bool(
            transformers.masking_utils.fast_all(torch.cat([mask, mask.new_ones((1, 1))], dim=-1).to(torch.bool))
        )

    changes = [lambda mask: mask.mul_(1), lambda mask: mask.__setitem__(0, 0), lambda mask: mask.t(), lambda m: m.data]
    for change in changes:
        mask = plugin("known_mask").KnownMask.of(
            torch.zeros(1, 3, dtype=torch.long), torch.ones(1, 3, dtype=torch.long)
        )
        assert type(mask.cumsum(-1)) is torch.Tensor and all_ones(mask)
        change(mask)
        assert not all_ones(mask)


class Never(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores):
        return torch.zeros(len(input_ids), dtype=torch.bool)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "only greedy and sampled"),
        ({"stopping_criteria": [Never()]}, "Never would see steps"),
        ({"prefix_allowed_tokens_fn": lambda *_: [3, 4]}, "PrefixConstrainedLogitsProcessor"),
        ({"pad_token_id": 1000}, "padding token"),
        ({"cache_implementation": "static", **EVERYTHING}, "this kind of cache"),
    ],
)
def test_it_steps_aside_and_says_so_once(relax, capsys, options, reason):
    def call():
        return describe(generate(model_of("llama", "cpu"), prompt_of("cpu"), **options, eos_token_id=[4, 5, 6, 7]))

    expected, link = call(), relax(5)
    assert [call(), call()] == [expected, expected]
    assert link.reads == 0 and capsys.readouterr().err.count(reason) == 1


def test_the_users_hook_sees_no_extra_step(relax, capsys):
    relax(5)
    model, calls = model_of("llama", "cpu"), []
    with model.lm_head.register_forward_hook(lambda *_: calls.append(1)):
        generate(model, prompt_of("cpu"), eos_token_id=list(range(48)))
    assert len(calls) == 1 and "forward hooks" in capsys.readouterr().err
