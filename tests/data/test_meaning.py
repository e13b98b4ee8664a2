"""A field that changes what a row means is honoured, or counted in the summary. All data is model-written."""

import json

import datasets
import pytest

from colo_plugin.data import DataError, load_packed, load_preferences

PLAIN = (
    "{% for m in messages %}({{ m.role }}){{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}(assistant){% endif %}"
)
CALLS = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
FULL = "{% for t in tools or [] %}{{ t.function | tojson }}{% endfor %}{{ mood }}" + PLAIN.replace(
    "{{ m.content }}", "{% if m.thinking %}~{{ m.thinking }}~{% endif %}{{ m.content }}" + CALLS
)
PAIR = {"prompt": "Q", "completion": "A"}
TOOL = {"name": "go", "parameters": {"type": "object"}}


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def says(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def system(content):
    return {"role": "system", "content": content}


def calls(*arguments, content=None):
    return says(content, tool_calls=[{"function": {"name": "go", "arguments": each}} for each in arguments])


def chat(*turns, **columns):
    return {"messages": list(turns), **columns}


def sharegpt(*turns):
    return {"conversations": [{"from": role, "value": text} for role, text in turns]}


@pytest.fixture
def tokenizer(make_tokenizer):
    return make_tokenizer(chat_template=FULL)


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"weight": "0.0"}, {"train": False}, {"loss_mask": 0}, {"masked": True}, {"label": False}],
    ids=str,
)
def test_a_turn_that_is_marked_so_is_not_trained(shown, mark):
    row = chat(user("Q"), says("No", **mark), user("Sure?"), says("Yes", weight=1))
    assert shown([row]) == ["(user)Q<end>(assistant)No<end>(user)Sure?<end>(assistant)[[Yes<end>]]"]


@pytest.mark.parametrize(
    "columns",
    [
        {"history": [["a", "b"]]},
        {"history": '[["a", "b"]]'},
        {"history": "[('a', 'b')]"},
        {"history": ["a", "b"]},
        {"chat_history": [user("a"), says("b")]},
        {"history": [{"prompt": "a", "response": "b"}]},
        {"history": {"role": ["user", "assistant"], "content": ["a", "b"]}},
        {"context": [user("a"), says("b")]},
    ],
    ids=str,
)
@pytest.mark.parametrize("row", [PAIR, chat(user("Q"), says("A"))], ids=["pair", "messages"])
def test_earlier_turns_come_after_the_system_turn_and_are_not_trained(shown, row, columns):
    expected = "(system)S<end>(user)a<end>(assistant)b<end>(user)Q<end>(assistant)[[A<end>]]"
    assert shown([row | columns | {"system": "S"}]) == [expected]


def test_a_row_without_history_is_written_like_the_others_of_its_file(shown):
    rows = [PAIR | {"history": []}, PAIR | {"history": [["a", "b"]]}]
    assert shown(rows)[0] == "(user)Q<end>(assistant)[[A<end>]]"
    assert shown(rows[:1]) == ["Q\n[[A</s>]]"]


@pytest.mark.parametrize(
    "row",
    [
        chat(says("A"), prompt="Q"),
        chat(user("Q"), response="A"),
        chat(user("Q"), says("A"), prompt="Q", answer="A"),
        chat(user([{"type": "text", "value": "Q"}]), says([{"type": "output_text", "text": "A"}])),
        chat(user("Q"), says(None, refusal="A")),
        chat({"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}),
        {"conversation": [{"input": "Q", "output": "A"}]},
        {"prompt": user("Q"), "completion": says("A")},
        {"prompt": json.dumps([user("Q")]), "completion": json.dumps([says("A")])},
    ],
    ids=str,
)
def test_other_spellings_of_an_exchange_give_the_same_row(shown, row):
    assert shown([row]) == ["(user)Q<end>(assistant)[[A<end>]]"]


def test_a_prompt_that_the_answer_quotes_still_opens_the_conversation(shown):
    assert shown([chat(says("Hi there"), prompt="Hi")]) == ["(user)Hi<end>(assistant)[[Hi there<end>]]"]


def test_a_column_that_starts_late_is_read(shown):
    rows = [PAIR] * 70 + [PAIR | {"system": "S"}, PAIR | {"weight": 0}, PAIR | {"answer": "B"}]
    assert shown(rows)[69:] == ["Q\n[[A</s>]]", "S\n\nQ\n[[A</s>]]", "Q\n[[A</s>]]"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (PAIR | {"label": False}, "marked as bad by 'label'"),
        (PAIR | {"label": "FALSE"}, "marked as bad by 'label'"),
        (PAIR | {"is_correct": 0}, "marked as bad by 'is_correct'"),
        ({"text": "T", "weight": 0}, "marked as bad by 'weight'"),
        (chat(user("Q"), says("A"), kto_tag=-1), "marked as bad by 'kto_tag'"),
        (PAIR | {"label": "maths", "kto_tag": False}, "marked as bad by 'kto_tag'"),
        (chat(user(" "), says("A")), "an empty user turn"),
        (chat(user("Q"), says("A", weight=0)), "no answer to learn"),
        (chat(user([{"type": "image"}, {"type": "text", "text": "Q"}]), says("A")), "an image, audio"),
        (chat(user("Q"), calls('{"floor": ')), "a tool call's arguments are not a JSON object"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_row_that_should_not_be_learnt_is_dropped(load, row, cause):
    with pytest.raises(DataError, match=f"no usable rows .*dropped, {cause}"):
        load([row])


def test_labels_that_name_classes_drop_nothing_and_a_flag_turns_a_column_off(load):
    assert len(load([PAIR | {"label": label} for label in (0, 1, 2)]).train) == 3
    rows = [PAIR | {"label": label} for label in (False, True)]
    assert [len(load(rows, ignore_columns=names).train) for names in (None, "id, Label")] == [1, 2]


@pytest.mark.parametrize(
    ("row", "note"),
    [
        (PAIR | {"rating": 1}, "not used, 'rating'"),
        ({"text": "a\xa0b"}, "no-break spaces"),
        (chat(user("Q"), says("\x1b[1mA")), "control characters"),
        (PAIR | {"weight": 0.5}, "'weight' other than 0 or 1"),
        (PAIR | {"history": "Smokes"}, "not used, 'history'"),
        (PAIR | {"history": ["a", "b"]}, "'history' has no roles"),
        (chat(user("Q"), says("A"), user("Bye"), target="B"), "'target' was put after their messages"),
        (chat(says("Hi"), user("Q"), says("A"), instruction="Serve"), "'instruction' was put before their messages"),
        (chat(system("<tools>go</tools>"), user("Q"), says("A"), tools=[TOOL]), "system turn lists tools too"),
        (PAIR | {"images": ["a.png"]}, "without their 'images'"),
        (PAIR | {"tools": [TOOL]}, "without their 'tools'"),
        (chat(user("Q"), says("A", weight=0.5)), "turn weight other than 0 or 1"),
        (chat(user("Q", train=True), says("A")), "weight to a user, system or tool turn"),
        (chat(user("Q"), says("A", mask=1)), "not used, 'mask'"),
        (chat(user("Q"), says("A"), prompt="Other"), "not used, 'prompt'"),
        (chat(system("S"), user("Q"), says("A"), system="Other"), "not used, 'system'"),
        (chat(user("Q"), calls({"floor": None})), "keep null arguments"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "labels differ from their input_ids"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_field_that_is_not_honoured_is_counted(load, row, note):
    assert note in load([row]).summary()


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("label", [0, 1]),
        ("label", ["no", "yes"]),
        ("correct", [0, 1]),
        ("weight", [0, 12.5]),
        ("history", [["asthma", "gout"], ["asthma"]]),
        ("history", [[3, 4], [[2019, 4]]]),
        ("history", [{"smoker": True}, [{"date": "May"}]]),
    ],
    ids=str,
)
def test_a_column_that_means_something_else_changes_no_row(load, shown, column, values):
    rows = [PAIR | {column: value} for value in values]
    assert shown(rows) == shown([PAIR] * 2)
    assert repr(column) in load(rows).summary()


def test_a_label_that_repeats_a_yes_or_no_answer_drops_nothing(load):
    rows = [{"question": f"Is {n} odd?", "answer": ("No.", "Yes.")[n % 2], "label": bool(n % 2)} for n in range(4)]
    splits = load(rows)
    assert len(splits.train) == 4
    assert "rename it kto_tag" in splits.summary()
    assert len(load([row | {"answer": str(n)} for n, row in enumerate(rows)]).train) == 2


@pytest.mark.parametrize("history", [[["", ""]], [user("Q")], float("nan")], ids=str)
def test_a_history_that_adds_nothing_changes_nothing(shown, history):
    assert shown([PAIR | {"history": history}], as_chat=True) == ["(user)Q<end>(assistant)[[A<end>]]"]


def test_a_history_that_ends_with_the_prompt_does_not_double_it(shown):
    assert shown([PAIR | {"history": [user("a"), says("b"), user("Q")]}]) == shown([PAIR | {"history": [["a", "b"]]}])


@pytest.mark.parametrize("column", ["instruction", "input", "output"])
def test_a_chat_that_a_row_is_about_stays_text(shown, column):
    row = {"instruction": "Do it", "input": "Now", "output": "Done", column: json.dumps([user("hi"), says("yo")])}
    assert shown([row]) == ["{instruction}\n\n{input}\n[[{output}</s>]]".format(**row)]


@pytest.mark.parametrize(
    ("last", "columns"),
    [("", {}), ("Bye", {"answer": "A"}), ("Bye", {"target": [1, 2]}), ("Bye", {"functions": ["main"]})],
    ids=str,
)
def test_a_conversation_that_ends_with_the_user_trains_its_own_answers(shown, last, columns):
    expected = f"(user)Q<end>(assistant)[[A<end>]](user){last}<end>"
    assert shown([chat(user("Q"), says("A"), user(last), **columns)]) == [expected]


@pytest.mark.parametrize(
    "columns", [{"conversation": "c-12"}, {"tools": "hammer"}, chat(user("Q"), says("Reference"))], ids=str
)
def test_other_columns_do_not_change_a_preference(load, columns):
    pair = {"prompt": [user("Q")], "chosen": [says("A")], "rejected": [says("B")]}
    splits = load([pair | columns], loader=load_preferences)
    assert splits.train[0] == pair
    assert repr(*columns) in splits.summary()


def test_a_row_that_is_used_whole_gets_no_note(load):
    row = chat(system("S"), user("Q", weight=0), says("A", weight=1), system="S", prompt="Q", label=True, id=None)
    assert len(load([row]).summary().splitlines()) == 2


def test_the_summary_stays_short_however_many_names_there_are(load):
    assert len(load([PAIR | {f"key{number}": 1} for number in range(200)]).summary().splitlines()) < 40


@pytest.mark.parametrize(
    "row",
    [
        chat(user("Q"), calls('{"floor": 3}', content="Up"), {"role": "tool", "content": {"ok": 1}}, tools=[TOOL]),
        chat(
            user("Q"),
            says("Up", function_call={"name": "go", "arguments": json.dumps('{"floor": 3}')}),
            {"role": "function", "name": "go", "content": '{"ok": 1}'},
            functions=[TOOL],
        ),
        chat(
            user("Q"),
            says([{"type": "text", "text": "Up"}, {"type": "tool_use", "name": "go", "input": {"floor": 3}}]),
            user([{"type": "tool_result", "content": [{"type": "text", "text": '{"ok": 1}'}]}]),
            tools=[{"name": "go", "input_schema": {"type": "object"}}],
        ),
        sharegpt(
            ("human", "Q"),
            ("gpt", "Up"),
            ("function_call", '{"name": "go", "arguments": {"floor": 3}}'),
            ("observation", '{"ok": 1}'),
        )
        | {"tools": json.dumps([TOOL])},
    ],
    ids=["openai", "legacy", "anthropic", "sharegpt"],
)
def test_tool_calls_of_each_format_give_the_same_row(shown, row):
    expected = json.dumps(TOOL) + '(user)Q<end>(assistant)[[Upgo{"floor": 3}<end>]](tool){"ok": 1}<end>'
    assert shown([row]) == [expected]


@pytest.mark.parametrize("arguments", [{"on": True}, '{"on": true}'])
@pytest.mark.parametrize("written", ["c.function.arguments", "'' + c.function.arguments"])
def test_a_template_that_needs_arguments_as_text_gets_json(shown, make_tokenizer, written, arguments):
    tokenizer = make_tokenizer(chat_template=FULL.replace("c.function.arguments | tojson", written))
    assert shown([chat(user("Q"), calls(arguments))], tokenizer=tokenizer)[0].endswith('[[go{"on": true}<end>]]')


def test_the_keys_that_arrow_adds_are_removed(shown, tmp_path):
    keys = ("floor", "heat")
    tools = [{"name": "go", "parameters": {key: {"type": "integer"}}} for key in keys]
    rows = [chat(user("Q"), calls({key: 3}), tools=[tool]) for key, tool in zip(keys, tools, strict=True)]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "made.parquet")
    assert shown((tmp_path / "made.parquet").read_bytes(), "a.parquet") == shown(rows)


def test_a_call_with_a_closing_token_of_its_own_ends_before_the_result(shown, make_tokenizer):
    template = FULL.replace("<end>", "{{ '<s>' if m.tool_calls else '<end>' }}")
    row = chat(user("Q"), calls({}), {"role": "tool", "content": "R"}, says("A"))
    expected = "(user)Q<end>(assistant)[[go{}<s>]](tool)R<end>(assistant)[[A<end>]]"
    assert shown([row], tokenizer=make_tokenizer(chat_template=template)) == [expected]


@pytest.mark.parametrize(
    "turn",
    [says("4", reasoning_content="So 4"), says([{"type": "thinking", "thinking": "So 4"}, {"text": "4"}])],
    ids=["field", "part"],
)
def test_reasoning_and_options_reach_the_template_under_its_own_names(shown, make_tokenizer, turn):
    tokenizer = make_tokenizer(chat_template=FULL.replace("}}~", "}}<end>"))
    row = chat(user("Q"), turn, chat_template_kwargs={"mood": "!"})
    assert shown([row], tokenizer=tokenizer) == ["!(user)Q<end>(assistant)[[~So 4<end>4<end>]]"]


def test_reasoning_is_trained_when_the_generation_prompt_skips_it(shown, make_tokenizer):
    tokenizer = make_tokenizer(chat_template=PLAIN.replace("(assistant)", "(assistant)<think></think>"))
    row = chat(user("Q"), says("<think>So</think>A"))
    assert shown([row], tokenizer=tokenizer) == ["(user)Q<end>(assistant)<think>[[So</think>A<end>]]"]


@pytest.mark.parametrize(
    ("template", "row", "note"),
    [
        (PLAIN, chat(user("Q"), calls({"a": 1}, content="A")), "dropped, the chat template omits tool calls"),
        (
            FULL.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            chat(user("Q"), calls({"a": 1}, {"a": 2})),
            "dropped, the chat template omits tool calls",
        ),
        (
            FULL.replace("in messages", "in messages if m.role != 'tool'"),
            chat(user("Q"), calls({}), {"role": "tool", "content": "Q"}, says("A")),
            "dropped, the chat template omits a tool's result",
        ),
        (PLAIN, chat(user("Q"), says("A"), tools=[TOOL]), "whose tools the chat template omits"),
        (PLAIN, chat(user("Q"), says("A", reasoning="A")), "whose reasoning the chat template omits"),
        (
            PLAIN.replace("m.content", "m.content.split('</think>')[-1]"),
            chat(user("Q"), says("<think>So</think>A")),
            "whose reasoning the chat template omits",
        ),
        (
            PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            chat(system("Q"), user("Q"), says("A")),
            "whose system turn the chat template omits",
        ),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_what_the_template_omits_is_counted(load, make_tokenizer, template, row, note):
    rows = [chat(user("Q"), says("A")), row]
    assert note in load(rows, tokenizer=make_tokenizer(chat_template=template)).summary()


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": says("A"), "rejected": says("B")},
        sharegpt(("human", "Q")) | {"chosen": {"from": "gpt", "value": "A"}, "rejected": {"from": "gpt", "value": "B"}},
        chat(user("Q"), chosen="A", rejected="B"),
        chat(user("Q"), says("A"), prompt="Q", chosen=[user("Q"), says("A")], rejected=[user("Q"), says("B")]),
    ],
    ids=["one turn", "sharegpt", "messages", "repeated"],
)
def test_other_spellings_of_a_preference_give_the_same_row(load, row):
    expected = {"prompt": [user("Q")], "chosen": [says("A")], "rejected": [says("B")]}
    assert load([row], loader=load_preferences).train[0] == expected


@pytest.mark.parametrize(("rejected", "note"), [(9, "rejected has the higher score"), (5, "scores are equal")])
def test_scores_that_contradict_a_preference_are_counted(load, rejected, note):
    row = {"prompt": "Q", "chosen": "A", "rejected": "B", "score_chosen": 5, "score_rejected": rejected}
    assert note in load([row], loader=load_preferences).summary()


def test_tools_in_preferences_are_rendered_or_counted(load):
    rows = [
        {"prompt": "Q", "chosen": [turn], "rejected": [says("B")], "tools": [TOOL]} for turn in (calls({}), says("A"))
    ]
    summary = load(rows, loader=load_preferences).summary()
    assert "dropped, tool calls in a preference" in summary
    assert "without their 'tools' (pass --render_chat" in summary
    prompt = json.dumps(TOOL) + "(user)Q<end>(assistant)"
    expected = [{"prompt": prompt, "chosen": chosen, "rejected": "B<end>"} for chosen in ("go{}<end>", "A<end>")]
    assert list(load(rows, loader=load_preferences, render_chat=True).train) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]},
        {"input_ids": "[5, 6, 7]", "completion_mask": "[0, 1, 1]"},
        {"input_ids": [0, 5, 6, 7, 0], "attention_mask": [0, 1, 1, 1, 0], "assistant_masks": [1, 0, 1, 1, 1]},
    ],
    ids=str,
)
def test_tokenized_rows_keep_their_masks_and_lose_their_padding(load, row):
    assert load([row]).train[0] == {"input_ids": [5, 6, 7], "labels": [-100, 6, 7]}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [5, 259]}, "'input_ids' holds 259. The tokenizer's ids run from 0 to 258"),
        ({"input_ids": [5, 6], "labels": [-1, 6]}, "'labels' holds -1"),
        ({"input_ids": [[5, 6]]}, "'input_ids' holds"),
        ({"input_ids": [5, 6], "labels": 1}, "'labels' holds 1, not a list"),
        ({"input_ids": [5, 6], "loss_mask": [1]}, "'loss_mask' has 1 values for 2 tokens"),
        ({"input_ids": [5, 6], "loss_mask": [1, 0.5]}, "'loss_mask' holds 0.5"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_tokenized_rows_that_do_not_fit_are_refused(load, row, message):
    with pytest.raises(DataError, match=f"line 1: {message}"):
        load([row])


def test_packing_ends_tokenized_documents_and_says_that_it_trains_masked_tokens(load):
    splits = load([{"input_ids": [5, 6], "labels": [-100, 6]}, {"input_ids": [7, 0]}], loader=load_packed)
    assert splits.train[0]["input_ids"] == [5, 6, 0, 7, 0]
    assert "masked tokens are trained too" in splits.summary()


def test_a_weight_written_as_nan_leaves_the_other_weights_in_force(shown):
    assert shown("question,answer,weight\nQ,A,NaN\nQ,B,0\nQ,C,1\n", "a.csv") == ["Q\n[[A</s>]]", "Q\n[[C</s>]]"]
