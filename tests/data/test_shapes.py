"""What the model sees, and is trained on, for each shape of row. All data is model-written."""

import pytest

from colo_plugin.data import DataError, load_preferences

TEMPLATE = (
    "<s>{% for m in messages %}({{ m.role }}){{ m.content | trim }}<end>|{% endfor %}"
    "{% if add_generation_prompt %}(assistant){% endif %}"
)


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "Hi"}, "[[Hi</s>]]"),
        ({"question": "Q ", "answer": True, "text": "unused"}, "Q\n[[true</s>]]"),
        ({"prompt": "The sky is", "completion": " blue"}, "The sky is[[ blue</s>]]"),
        ({"prompt": "Q", "completion": 0}, "Q\n[[0</s>]]"),
        ({"instruction": "Add", "input": "1 2", "output": "3"}, "Add\n\n1 2\n[[3</s>]]"),
        ({"instruction": "Greet", "input": "", "output": "Hi", "system": "Be kind"}, "Be kind\n\nGreet\n[[Hi</s>]]"),
        ({"input": "Q", "output": "A"}, "Q\n[[A</s>]]"),
        ({"messages": turns("Q", "A")}, "User:\nQ\nAssistant:\n[[A</s>]]\n"),
        ({"messages": str(turns("Q", "A"))}, "User:\nQ\nAssistant:\n[[A</s>]]\n"),
    ],
)
def test_each_shape_trains_on_its_answer_and_the_end_token(shown, row, expected):
    assert shown([row]) == [expected]


def test_labels_are_the_answers_own_tokens(load, tokenizer):
    question, answer = tokenizer(["Q?\n", "Yes"]).input_ids
    row = load([{"question": "Q?", "answer": "Yes"}]).train[0]
    assert row == {"input_ids": [*question, *answer, 0], "labels": [-100, -100, -100, *answer, 0]}


def test_flags_name_other_columns_and_settle_ambiguous_ones(load, shown):
    rows = [{"English": "cat", "French": "chat", "text": "unused"}]
    assert shown(rows, prompt_column="english", answer_column="French") == ["cat\n[[chat</s>]]"]
    with pytest.raises(DataError, match="--text_column is 'german', but the columns are 'english', 'french'"):
        load(rows, text_column="German")
    with pytest.raises(DataError, match="line 1: no known shape fits"):
        load(rows, prompt_column="English")
    rows = [{"question": "Q", "answer": "A", "solution": "S"}]
    with pytest.raises(DataError, match=r"'answer' and 'solution' could be the answer.*--answer_column"):
        load(rows)
    assert shown(rows, answer_column="solution") == ["Q\n[[S</s>]]"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": turns("a?", " a ", "b?", [{"type": "text", "text": "b"}])},
        {
            "conversations": [
                {"from": role, "value": text}
                for role, text in [("human", "a?"), ("GPT", "a"), ("User", "b?"), ("bot", "b")]
            ]
        },
    ],
)
def test_every_assistant_turn_is_trained_with_its_closing_token(shown, make_tokenizer, row):
    tokenizer = make_tokenizer(start=True, chat_template=TEMPLATE)
    expected = "<s>(user)a?<end>|(assistant)[[a<end>]]|(user)b?<end>|(assistant)[[b<end>]]|"
    assert shown([row], tokenizer=tokenizer) == [expected]


def test_assistant_turns_in_a_prompt_column_are_not_trained(shown, make_tokenizer):
    chat = turns("a?", "a", "b?", "b")
    rows = [{"prompt": chat[:3], "completion": chat[3:]}]
    expected = "<s>(user)a?<end>|(assistant)a<end>|(user)b?<end>|(assistant)[[b<end>]]|"
    assert shown(rows, tokenizer=make_tokenizer(chat_template=TEMPLATE)) == [expected]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (  # the generation prompt is no prefix of the conversation
            TEMPLATE.replace("(assistant)", "(assistant thinks)"),
            "<s>(user)a<end>|(assistant)[[a<end>]]|(user)a<end>|(assistant)[[a<end>]]|",
        ),
        (  # the answer also occurs in the heading of its turn
            TEMPLATE.replace("}})", "}} a)").replace("(assistant)", "(assistant"),
            "<s>(user a)a<end>|(assistant[[ a)a<end>]]|(user a)a<end>|(assistant[[ a)a<end>]]|",
        ),
        (  # nothing closes a turn
            TEMPLATE.replace("<end>|", ""),
            "<s>(user)a(assistant)[[a]](user)a(assistant)[[a</s>]]",
        ),
    ],
)
def test_answers_are_found_under_unusual_templates(shown, make_tokenizer, template, expected):
    assert shown([{"messages": turns(*"aaaa")}], tokenizer=make_tokenizer(chat_template=template)) == [expected]


def test_a_tool_call_is_trained_only_if_the_template_writes_it(load, shown, make_tokenizer):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add"}}]}
    rows = [{"messages": [*turns("Q"), call]}]
    template = TEMPLATE.replace("<end>", "{% for c in m.tool_calls %}{{ c.function.name }}(){% endfor %}<end>")
    expected = "<s>(user)Q<end>|(assistant)[[add()<end>]]|"
    assert shown(rows, tokenizer=make_tokenizer(chat_template=template)) == [expected]
    with pytest.raises(DataError, match="the chat template omits tool calls: 1"):
        load(rows, tokenizer=make_tokenizer(chat_template=TEMPLATE))


def test_pairs_use_the_chat_template_only_when_asked(load, shown, make_tokenizer):
    rows, tokenizer = [{"question": "Q", "answer": "A"}], make_tokenizer(chat_template=TEMPLATE)
    assert "pass --as_chat" in load(rows, tokenizer=tokenizer).summary()
    assert shown(rows, tokenizer=tokenizer, as_chat=True) == ["<s>(user)Q<end>|(assistant)[[A<end>]]|"]


def test_an_unknown_role_is_refused(load):
    with pytest.raises(DataError, match="line 2: the role 'narrator' is unknown"):
        load([{"messages": turns("Q", "A")}, {"messages": [{"role": "narrator", "content": "x"}]}])


def test_start_and_end_tokens_appear_once(shown, make_tokenizer):
    rows = [{"question": "Q", "answer": "A"}, {"question": "<s>Q", "answer": "A</s>"}]
    assert shown(rows, tokenizer=make_tokenizer(start=True)) == ["<s>Q\n[[A</s>]]"] * 2


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "<s>Q", "chosen": 1, "rejected": "B"}, ("Q\n", "1", "B")),
        ({"chosen": "It is blue", "rejected": "It is black"}, ("It is", " blue", " black")),
        ({"chosen": turns("Q", "A"), "rejected": turns("Q", "B")}, ("User:\nQ\nAssistant:\n", "A</s>", "B</s>")),
    ],
)
def test_preferences_come_as_prompt_chosen_and_rejected(load, make_tokenizer, row, expected):
    splits = load([row], loader=load_preferences, tokenizer=make_tokenizer(start=True))
    assert splits.train[0] == dict(zip(("prompt", "chosen", "rejected"), expected, strict=True))


def test_preferences_stay_conversations_for_a_chat_model(load, make_tokenizer):
    good, bad = turns("Q", "A"), turns("Q", "B")
    rows = [{"prompt": "Q", "chosen": good, "rejected": other} for other in (bad, good)]
    splits = load(rows, loader=load_preferences, tokenizer=make_tokenizer(chat_template=TEMPLATE))
    assert list(splits.train) == [{"prompt": good[:1], "chosen": good[1:], "rejected": bad[1:]}]
    assert "dropped, chosen and rejected are the same" in splits.summary()
