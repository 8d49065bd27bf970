"""Sessions in traces, nested keys, and rows that cannot be read."""

import json

import pytest
from conftest import write
from hypothesis import given
from hypothesis import strategies as st

from sim.core.errors import InputError
from sim.scenario.schema import Workload
from sim.workload.traces import read_trace

MS = 10**6


def lines(*rows):
    return "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)


def read(text, **keys):
    return read_trace(write("trace.txt", text), Workload(**keys))


def turn(length, **more):
    return {"input_length": length, "output_length": 10} | more


def chat(chat_id, parent, seconds):
    return turn(100 + chat_id, chat_id=chat_id, parent_chat_id=parent, timestamp=seconds)


def test_a_turn_with_a_delay_follows_its_session():
    trace = read(
        lines(
            turn(1024, session_id="a", timestamp=0, hash_ids=[1, 2]),
            turn(700, session_id="b", timestamp=100, hash_ids=[7, 8]),
            turn(1536, session_id="a", delay=2500.5, hash_ids=[1, 2, 3]),
            turn(50, timestamp=40),
        )
    )
    assert (trace.input_len, trace.arrival_ns) == ([1024, 1536, 50, 700], [0, 0, 40 * MS, 100 * MS])
    assert (trace.session, trace.previous) == (["a", "a", None, "b"], [None, 0, None, None])
    assert trace.think_ns == [None, 2_500_500_000, None, None]


def test_a_file_without_links_has_no_sessions():
    for text in (lines(chat(1, -1, 0), chat(2, -1, 1)), "arrival_s,input_len,output_len,session,turn\n0,5,5,,\n"):
        trace = read(text)
        assert (trace.session, trace.previous, trace.think_ns) == (None, None, None)


def test_keys_may_first_appear_far_down_the_file():
    rows = [turn(5, timestamp=n) for n in range(1500)]
    trace = read(lines(*rows, turn(5, timestamp=2000, session_id=0), turn(25, session_id=0, delay=3)))
    assert (trace.session[-3:], trace.previous[-1], trace.think_ns[-1]) == ([None, "0", "0"], 1500, 3 * MS)


def test_sessions_need_no_times():
    trace = read(lines(turn(5, conversation_id="x"), turn(6, conversation_id="y"), turn(30, conversation_id="x")))
    assert (trace.arrival_ns, trace.previous) == (None, [None, None, 0])


def test_a_first_turn_with_no_time_takes_that_of_the_row_above(caplog):
    trace = read(lines(turn(1, session_id="a"), turn(2, timestamp=5), turn(3, timestamp=9), turn(4, session_id="b")))
    assert trace.arrival_ns == [0, 0, 4 * MS, 4 * MS] and "2 of its sessions begin with no time" in caplog.text


def test_parents_may_branch_be_unknown_or_come_later():
    trace = read(lines(chat(3, 1, 0.5), chat(1, -1, 1), chat(2, 1, 4), chat(4, 99, 2), chat(5, 3, 3)))
    assert trace.input_len == [101, 103, 104, 105, 102]
    assert trace.arrival_ns == [0, 0, 1000 * MS, 2000 * MS, 3000 * MS]
    assert (trace.session, trace.previous) == (["1", "1", "4", "1", "1"], [None, 0, None, 1, 0])


def test_ids_from_a_data_frame_still_match():
    trace = read("chat_id,parent_chat_id,timestamp,input_length,output_length\n1,,0,5,5\n2,1.0,1,20,5\n")
    assert trace.previous == [None, 0]


def test_whole_numbers_with_a_point_are_ids():
    trace = read(lines(turn(9, session_id=1.0, hash_ids=[1.0, 2.0]), turn(30, session_id=1, hash_ids=[1, 2])))
    assert (trace.hash_ids, trace.previous) == ([[1, 2], [1, 2]], [None, 0])


def test_one_json_value_may_stand_below_a_title_in_a_fence():
    assert read(f"Our requests\n```json\n{json.dumps([turn(1), turn(2)], indent=1)}\n```\n").input_len == [1, 2]


def test_a_cycle_is_refused_at_one_of_its_rows():
    with pytest.raises(InputError, match="line 2: parent_chat_id leads back"):
        read(lines(chat(3, 1, 0), chat(1, 2, 0), chat(2, 1, 1)))


@given(st.lists(st.tuples(st.integers(-1, 12), st.integers(0, 5)), min_size=2, max_size=12), st.randoms(), st.data())
def test_every_link_points_back_to_the_parent_under_any_limit(rows, random, data):
    parents = [parent if parent < n else -1 for n, (parent, _) in enumerate(rows)]
    parents[1] = 0
    shuffled = [chat(n, parents[n], seconds) for n, (_, seconds) in enumerate(rows)]
    random.shuffle(shuffled)
    trace = read(lines(*shuffled), limit=data.draw(st.integers(1, len(rows))))
    assert trace.arrival_ns == sorted(trace.arrival_ns)
    for place, before in enumerate(trace.previous):
        assert parents[trace.input_len[place] - 100] == (-1 if before is None else trace.input_len[before] - 100)
        assert before is None or before < place


def test_our_own_results_read_back_as_sessions():
    header = "arrival_s,input_len,output_len,session,turn\n"
    trace = read(header + "3,40,5,7,2\n0,10,5,7,0\n1,9,5,,\n2,20,5,7,1\n2.5,21,5,7,1\n")
    assert (trace.input_len, trace.previous) == ([10, 9, 20, 21, 40], [None, None, 0, 0, 3])


def test_new_text_becomes_whole_prompts():
    text = lines(
        turn(1024, session_id="a", timestamp=0, hash_ids=[1, 2]),
        turn(2000, session_id="a", delay=1, hash_ids=[3, 4, 5, 6]),
        turn(30, session_id="a", delay=1, hash_ids=[7]),
    )
    trace = read(text)
    assert (trace.input_len, trace.hash_ids) == ([1024, 3034, 3074], [[1, 2], [], []])
    assert read(text, columns={"input_len": "input_length"}).input_len == [1024, 2000, 30]


def test_a_log_with_a_time_in_every_row_keeps_its_lengths():
    trace = read(lines(turn(100, session_id="a", timestamp=9), turn(300, session_id="a", timestamp=1)))
    assert (trace.input_len, trace.previous) == ([300, 100], [None, 0])


def test_columns_reach_any_depth_and_name_the_links():
    def row(length, **more):
        return {"m": {"in": {"n": length}, "out": {"n": 3}}, "who": {"is": {"id": "u"}}} | more

    columns = {"input_len": "m.in.n", "output_len": "m.out.n", "session": "who.is.id", "delay": "pause"}
    trace = read(lines(row(5), row(20, pause=7)), columns=columns)
    assert (trace.input_len, trace.previous, trace.think_ns) == ([5, 20], [None, 0], [None, 7 * MS])


CSV = "arrival_s,input_len,output_len\n0,1,5\n{}\n2,2,5\n"
DATED = "time,input_len,output_len\n2024-01-31 10:00:00,1,5\n{}\n2024-01-31 10:00:02,2,5\n"
GOOD = (turn(1, timestamp=0), turn(2, timestamp=2000))
LOG = "INFO 2026-05-01 09:00:0{},000 1 a.py[line:1] InputToken={}, OutputToken=5, TTFT=0.1, E2E=1.0, IsPrefill=False\n"
BAD_FILES = [
    *((CSV.format(row), 3) for row in ("1,x,5", "1,5", "1,5,5,5", ",5,5", "-1,5,5", "1,-5,5", "1,#N/A,5", "\0\0")),
    *((DATED.format(row), 3) for row in ("soon,5,5", "2024,5,5", "2024-01-32 10:00:01,5,5")),
    *((lines(GOOD[0], row, GOOD[1]), 2) for row in ('{"timestamp": 1, "inp', "[1]", {"timestamp": 1}, turn(5))),
    *((lines(row, *GOOD), 1) for row in ('{"timestamp": 1, "inp', {"run": "a"}, turn(5))),
    (lines(GOOD[0], turn(5, timestamp=1, hash_ids=[None]), GOOD[1]), 2),
    (lines(GOOD[0] | {"session_id": 1}, turn(50, session_id=1, delay=-4), GOOD[1]), 2),
    ("session,arrival_s,input_len,output_len\na,0,1,5\nb,2,2,5\nTotal,2,3,10\n", 4),
    (LOG.format(1, 1) + LOG.format(2, "x") + LOG.format(3, 2), 2),
]


@pytest.mark.parametrize(("text", "line"), BAD_FILES)
def test_a_bad_row_is_refused_or_skipped(text, line, caplog):
    with pytest.raises(InputError, match=rf"line {line}: .*workload\.skip_bad_rows"):
        read(text)
    trace = read(text, skip_bad_rows=True, limit=2)
    assert (trace.input_len, trace.arrival_ns) == ([1, 2], [0, 2000 * MS])
    assert f"skipped 1 bad row (line {line})" in caplog.text


def test_many_bad_rows_are_counted(caplog):
    read(CSV.format("\n".join(["1,x,5"] * 7)), skip_bad_rows=True)
    assert "skipped 7 bad rows (lines 3, 4, 5, 6, 7, ...)" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input_len,output_len\nx,1\n1,y\n", "no row can be read"),
        ('{"a": 1,,}\n{"a": 2,,}\n', "no row can be read"),
        ("input_len;output_len\n5;5\n2.000;5\n", "thousand times off"),
        (CSV.format('1,"5,5'), "never closed"),
    ],
)
def test_what_skipping_does_not_cure(text, message):
    with pytest.raises(InputError, match=message):
        read(text, skip_bad_rows=True)
