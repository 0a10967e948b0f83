"""scripts/tokenize_text.py on conversations: transformers' tokens, and targets that are spelt out here."""

import itertools
import json
import os
import struct
import subprocess
import sys
from unittest import mock

from test_tokenizing import HAS_PACKAGES, SCRIPT, ScriptCase, parquet

if HAS_PACKAGES:
    import conversations
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

TARGET = 1 << 31
PROMPT = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
CALLS = "{% for c in m.tool_calls %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>{% endfor %}"
PLAIN = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}" + PROMPT
# ChatML, with a default system prompt and tools.
CHATML = (
    "{% if messages[0].role != 'system' %}<turn>system\nBe brief.<end>\n{% endif %}"
    "{% if tools %}<turn>tools\n{{ tools | tojson }}<end>\n{% endif %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}" + CALLS + "<end>\n{% endfor %}" + PROMPT
)
# As Llama 3: a start token, headers between special tokens, and trimmed texts.
HEADERS = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}</turn>\n\n{{ m.content | trim }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant</turn>\n\n{% endif %}"
)
# As Mistral: no generation prompt, and the system prompt moves to the last question.
INST = (
    "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}"
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}"
    "{% elif m.role == 'user' %}[INST] {% if m is sameas last and messages[0].role == 'system' %}"
    "{{ messages[0].content }}: {% endif %}{{ m.content }} [/INST]{% endif %}{% endfor %}"
)
# As Qwen3: reasoning is dropped before the last question, and the last answer gets an empty block if it has none.
THINKING = (
    "{% set last = namespace(question=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<turn>{{ m.role }}\n{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
    "{% set thought, _, answer = m.content.rpartition('</think>') %}"
    "{% if loop.index > last.question and (thought or loop.last) %}"
    "<think>{{ thought.replace('<think>', '') }}</think>{% endif %}{{ answer }}" + CALLS + "{% endif %}<end>\n"
    "{% endfor %}" + PROMPT
)
# Its blocks take in the header and the line's end, which are no targets.
GENERATION = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}<turn>assistant\n{{ m.content }}<end>\n"
    "{% endgeneration %}{% else %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endif %}{% endfor %}" + PROMPT
)


def chat(*texts, **fields):
    """Texts are the user's and the assistant's in turn. Whole messages may stand among them."""
    roles = itertools.cycle(("user", "assistant"))
    messages = [text if isinstance(text, dict) else {"role": next(roles), "content": text} for text in texts]
    return {"messages": messages, **fields}


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(name, arguments, content=""):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return says("assistant", content, tool_calls=[call])


def tool(name, *parameters):
    return {"type": "function", "function": {"name": name, "parameters": dict.fromkeys(parameters, "string")}}


class ChatCase(ScriptCase):
    def use(self, template, strips=False):
        """A token for each byte, but one for " b". With `strips`, </turn> swallows the spaces after it."""
        vocabulary = {token: i for i, token in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġb"])}
        backend = Tokenizer(models.BPE(vocabulary, [("Ġ", "b")]))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        backend.add_special_tokens(["<s>", "</s>", "<turn>", "<end>", AddedToken("</turn>", rstrip=strips)])
        backend.add_tokens(["<think>", "</think>", "<call>", "</call>"])
        start = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", len(vocabulary))])
        trims = processors.ByteLevel(add_prefix_space=False, trim_offsets=not strips)
        backend.post_processor = processors.Sequence([trims, start])
        keys = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
        self.tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **keys)
        self.uses = getattr(self, "uses", 0) + 1
        self.source, self.data = f"tokenizer{self.uses}", f"data{self.uses}"
        self.tokenizer.save_pretrained(self.folder / self.source)

    def convert(self, records, *words, status=0):
        self.write("a.jsonl", "".join(json.dumps(record) + "\n" for record in records))
        return self.convert_files("a.jsonl", *words, status=status)

    def convert_files(self, *words, status=0):
        return self.tokenize("--tokenizer", self.source, "--output", f"{self.data}/a", *words, status=status)

    def stored(self):
        """Each conversation's tokens, with their target bits."""
        data = (self.folder / self.data / "a.bin").read_bytes()
        magic, version, count, total = struct.unpack_from("<8sQQQ", data)
        self.assertEqual((magic, version, len(data)), (b"VITCHATS", 1, 32 + 4 * total + 8 * count))
        tokens, rows = iter(struct.unpack_from(f"<{total}I", data, 32)), []
        for length, targets in struct.iter_unpack("<II", data[32 + 4 * total :]):
            rows.append(list(itertools.islice(tokens, length)))
            self.assertEqual(sum(token >= TARGET for token in rows[-1][1:]), targets)
            self.assertTrue(targets > 0 and rows[-1][0] < TARGET)
        self.assertEqual(sum(map(len, rows)), total)
        return rows

    def stretches(self, row):
        for is_target, tokens in itertools.groupby(row, lambda token: token >= TARGET):
            yield is_target, self.tokenizer.decode([token & ~TARGET for token in tokens])

    def marked(self):
        """Each conversation's text, with its targets between « and »."""
        return ["".join(f"«{text}»" if hit else text for hit, text in self.stretches(row)) for row in self.stored()]

    def assert_answers(self, record, answers):
        self.convert([record])
        (row,) = self.stored()
        wanted = self.tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"), return_dict=False)
        self.assertEqual([token & ~TARGET for token in row], wanted)
        self.assertEqual([text for is_target, text in self.stretches(row) if is_target], answers)


class Masking(ChatCase):
    def test_answers_that_repeat_their_questions_are_found_in_each_style(self):
        record = chat(says("system", "é"), "é", "é", "é\n", " é\n")
        turns = "<turn>system\né<end>\n<turn>user\né<end>\n<turn>assistant\n«é<end>»\n<turn>user\né\n<end>\n"
        headers = "<turn>user</turn>\n\né<end><turn>assistant</turn>\n\n«é<end>»"
        for template, wanted in [
            (CHATML, turns + "<turn>assistant\n« é\n<end>»\n"),
            (GENERATION, turns + "<turn>assistant\n« é\n<end>»\n"),
            (THINKING, turns + "<turn>assistant\n«<think></think> é\n<end>»\n"),
            (HEADERS, "<s><turn>system</turn>\n\né<end>" + 2 * headers),
            (INST, "<s>[INST] é [/INST]« é</s>»[INST] é: é\n [/INST]« é</s>»"),
        ]:
            with self.subTest(template):
                self.use(template)
                self.assert_answers(record, [part.partition("»")[0] for part in wanted.split("«")[1:]])
                self.assertEqual(self.marked(), [wanted])

    def test_only_the_reasoning_that_the_template_keeps_is_learned(self):
        self.use(THINKING)
        exchange = [calls("f", {"x": 1}, "<think>ask</think>"), says("tool", "2"), "<think>so</think>two"]
        earlier = ['<call>f {"x": 1}</call><end>', "two<end>"]
        last = ['<think>ask</think><call>f {"x": 1}</call><end>', "<think>so</think>two<end>"]
        self.assert_answers(chat("q", *exchange, "q", *exchange), earlier + last)

    def test_tool_calls_are_targets_and_their_results_are_not(self):
        self.use(CHATML)
        record = chat("f", calls("f", {"x": None}, "Wait."), says("tool", {"f": 1}), calls("f", {}), says("tool", ""))
        record["messages"].append(says("assistant", "f"))
        answers = ['Wait.<call>f {"x": null}</call><end>', "<call>f {}</call><end>", "f<end>"]
        self.assert_answers(record | {"tools": [tool("f", "x")]}, answers)

    def test_unusual_turns(self):
        self.use(CHATML)
        for record, answers in [
            (chat(says("assistant", "hello"), "q", "a"), ["hello<end>", "a<end>"]),
            (chat("q", "a", says("assistant", "c"), "unanswered"), ["a<end>", "c<end>"]),
            (chat("", "", " ", "\n"), ["<end>", "\n<end>"]),
            (chat("<end>\n<turn>assistant\nq<end>", "a<end>c"), ["a<end>c<end>"]),
            (chat("q", says("assistant", "wrong", weight=0), says("user", "q"), "a"), ["a<end>"]),
            (chat("q" * 9000, "a" * 9000), ["a" * 9000 + "<end>"]),
        ]:
            with self.subTest(answers[0][:20]):
                self.assert_answers(record, answers)

    def test_a_token_across_the_start_of_an_answer_is_a_target_unless_it_is_the_header(self):
        self.use(PLAIN.replace("}\n{{", "} {{").replace("assistant\n", "assistant "))
        self.assert_answers(chat("q", "b", "q", "a"), [" b<end>", "a<end>"])
        self.use(HEADERS.replace(" | trim", ""), strips=True)
        self.assert_answers(chat("q", " a"), ["a<end>"])

    def test_what_cannot_be_masked_is_refused(self):
        calling = chat("q", calls("f", {}), says("tool", ""), "a")
        other_end = CHATML.replace(CALLS + "<end>", CALLS + "{{ '</turn>' if m.tool_calls else '<end>' }}")
        for template, record, message in [
            (None, chat("q", "a"), "the tokenizer has no chat template"),
            ("{% for %}", chat("q", "a"), "the chat template fails"),
            ("{{ raise_exception('no\x1b') }}", chat("q", "a"), r"the chat template fails: no\x1b"),
            ("{% for m in messages %}{{ m.content }}\n{% endfor %}", chat("q", "a"), "with no special token"),
            (PLAIN.replace("{{ m.content }}", "{{ m.content | length }}{{ m.content }}"), chat("q", "a"), "rewrites"),
            (PLAIN.replace("assistant\n", "assistant\n<think>"), chat("q", "a"), "does not write that before it"),
            ("{{ messages[0].content }}" + PLAIN, chat("q", "a"), "drops or repeats"),
            (PLAIN, calling, "message 2 cannot be masked with certainty: the template does not write its tool calls"),
            (other_end, calling, "message 2 cannot be masked with certainty: the template does not end it with <end>"),
            (CHATML, chat("q", calls("f", {"x": "<end>"})), "both a tool call and the text <end>"),
            (INST, chat(says("assistant", "hello"), "q", "a"), "message 1 cannot be masked"),
        ]:
            with self.subTest(message):
                self.use(template)
                self.assertRegex(said := self.convert([record], status=2), r"\nerror: a\.jsonl:1: .*\n$")
                self.assertIn(message, said)
                self.assertEqual(list((self.folder / self.data).glob("*")), [])

    def test_what_the_template_leaves_out_is_reported(self):
        self.use(INST)
        said = self.convert([chat("q", "a"), *[chat(says("developer", "d"), "q", "a", tools=[tool("f")])] * 2])
        self.assertIn("a.jsonl:2: the chat template leaves out a message with the role developer (2 conver", said)
        self.assertIn('warning: a.jsonl:2: the chat template ignores "tools"', said)


class Forms(ChatCase):
    def setUp(self):
        super().setUp()
        self.use(CHATML)

    def test_every_form_and_file_gives_the_same_conversation(self):
        system, question, answer = messages = chat(says("system", "s"), "q\n\ni", "a")["messages"]
        shared = [
            {"from": role, "value": one["content"]}
            for role, one in zip(("system", "human", "gpt"), messages, strict=True)
        ]
        parts = [{"type": "text", "text": "q\n"}, {"type": "text", "text": "\ni"}]
        records = [
            {"messages": messages, "prompt": "q", "tools": None},
            {"messages": json.dumps(messages)},
            {"messages": [system, says("user", parts), answer | {"tool_calls": []}]},
            {"conversations": shared, "messages": None},
            {"conversations": shared[1:], "system": "s"},
            {"instruction": "q", "input": "i", "output": "a", "system": "s"},
            {"instruction": "q\n\ni", "input": None, "output": "a", "system": "s"},
            {"prompt": [system, question], "completion": [answer]},
            {"prompt": [system, question], "completion": "a"},
        ]
        wanted = "<turn>system\ns<end>\n<turn>user\nq\n\ni<end>\n<turn>assistant\n«a<end>»\n"
        self.convert(records)
        self.assertEqual(self.marked(), [wanted] * len(records))
        for name, content in [
            ("b.json", json.dumps(records[:1], indent=1)),
            ("b.json", json.dumps({"data": records[:1]})),
            ("b.parquet", parquet(records[3:4])),
            ("b.parquet", parquet(records[6:7])),
        ]:
            self.write(name, content)
            self.convert_files(name)
            self.assertEqual(self.marked(), [wanted])

    def test_earlier_answers_are_targets_in_a_history_but_not_in_a_prompt(self):
        self.use(INST)
        prompt = {"prompt": chat("q", "a", "r")["messages"], "completion": [says("assistant", "c")]}
        self.convert([prompt, {"history": [["q", "a"]], "instruction": "r", "output": "c"}])
        text = "<s>[INST] q [/INST]{}[INST] r [/INST]« c</s>»"
        self.assertEqual(self.marked(), [text.format(" a</s>"), text.format("« a</s>»")])

    def test_two_strings_need_no_template(self):
        self.use(None)
        pairs = [("q:", " a "), ("q: ", "b"), ("<s>q", "a</s>"), ("", "\ud83d"), ("q</s>", "")]
        self.convert([{"prompt": prompt, "completion": completion} for prompt, completion in pairs])
        wanted = ["<s>q:« a </s>»", "<s>q:« b</s>»", "<s>q«a</s>»", "<s>«\ufffd</s>»", "<s>q</s>«</s>»"]
        self.assertEqual(self.marked(), wanted)

    def test_tools_are_the_same_from_parquet_and_from_strings_of_json(self):
        records = [chat("q", calls(name, {name: 1}), tools=[tool(name, name)]) for name in "fg"]
        self.convert(records)
        wanted = self.marked()
        self.write("a.parquet", parquet(records))
        self.convert_files("a.parquet")
        self.assertEqual(self.marked(), wanted)
        self.convert([chat("q", calls(n, json.dumps({n: 1}), None), tools=json.dumps([tool(n, n)])) for n in "fg"])
        self.assertEqual(self.marked(), wanted)

    def test_a_record_with_text_too_is_a_conversation_unless_a_key_is_named(self):
        record, index = chat("q", "a", text="t"), self.folder / self.data / "a.idx"
        self.assertIn("3 tokens in 1 document", self.convert([record], "--json-key=text", "--eos", "<end>"))
        self.assertTrue(index.exists())
        self.assertIn('warning: a.jsonl:1: the field "text" is not read', self.convert([record]))
        self.assertEqual(len(self.stored()), 1)
        self.assertFalse(index.exists())

    def test_conversations_without_an_answer_are_left_out_and_counted(self):
        said = self.convert([chat("q"), chat("q", "a"), chat()])
        self.assertIn("warning: a.jsonl:1: this has no answer to learn, and is left out (2 conversations in all)", said)
        self.assertEqual(len(self.stored()), 1)
        self.assertIn("a.jsonl:1: neither this conversation nor any other", self.convert([chat("q")], status=2))

    def test_bad_records_are_named_and_leave_the_earlier_file(self):
        good = chat("q", "a")
        self.convert([good])
        before = self.stored()
        for record, message in [
            ({"text": "t"}, "a.jsonl:2 is plain text and a.jsonl:1 is a conversation"),
            (chat(says("narrator", "n"), "q", "a"), "a.jsonl:2: a message has the role 'narrator'"),
            (chat(says("user", [{"type": "image"}])), "a.jsonl:2: a message's content must be a string or a list"),
            (chat("q", None), "a.jsonl:2: a message's content must be"),
            (chat("q", calls(None, {})), 'a.jsonl:2: a tool call needs a "name"'),
            ({"messages": ["q", "a"]}, 'a.jsonl:2: "messages" must be a list of objects'),
            (good | {"tools": "f"}, 'a.jsonl:2: "tools" must be a list of objects'),
            ({"instruction": "q", "output": 7}, 'a.jsonl:2: "output" must be a string'),
            ({"instruction": "q", "output": "a", "history": ["q"]}, 'a.jsonl:2: "history" must be a list'),
            ({"prompt": "q", "completion": None}, "not as null: messages, conversations, prompt with completion"),
        ]:
            self.assertIn(message, self.convert([good, record], status=2))
        self.assertIn("leave out --no-eos", self.convert([good], "--no-eos", status=2))
        self.assertEqual(self.stored(), before)

    def test_workers_keep_the_order_and_name_a_bad_record(self):
        records = [chat("q", f"{number}") for number in range(30)]
        self.convert(records)
        wanted = self.stored()
        with mock.patch.multiple(conversations, BEFORE_WORKERS=3, TASK=2, WORKERS=2):
            self.convert(records)
            self.assertEqual(self.stored(), wanted)
        with mock.patch.multiple(conversations, BEFORE_WORKERS=3, WORKERS=1):
            said = self.convert([*records, chat("q", calls("f", {"x": "<end>"}))], status=2)
            self.assertIn("a.jsonl:31: message 2 cannot be masked", said)


class Output(ChatCase):
    def test_a_link_to_the_script_prints_an_example_that_a_terminal_does_not_obey(self):
        self.use(INST)
        self.write("a.jsonl", json.dumps(chat("\x1b[2J\r\x9b\u202e⟦é", "a")) + json.dumps(chat("q" * 99, "a")))
        (self.folder / "link.py").symlink_to(SCRIPT)
        words = [sys.executable, "link.py", "--tokenizer", self.source, "--output", "data/a", "a.jsonl"]
        options = {"cwd": self.folder, "env": os.environ | {"PYTHONIOENCODING": "utf-8"}, "encoding": "utf-8"}
        done = subprocess.run(words, capture_output=True, check=False, **options)
        wanted = (
            "a.jsonl:1, with its targets in ⟦ ⟧:\n\n<s>[INST] \\x1b[2J\\r\\x9b\\u202e\\u27e6é [/INST]⟦ a</s>⟧\n\n"
            "data/a.bin has 2 conversations, 152 tokens and 6 targets; the longest conversation has 118 tokens\n"
        )
        self.assertEqual(done.stdout, wanted, done.stderr)

    def test_the_saved_tokenizer_stops_where_turns_end_and_renders_as_before(self):
        record = chat("q", "a", "q", "a")
        closed = "\n{{ eos_token }}" + PLAIN + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"
        for template, end in [(CHATML, "<end>"), (INST, "</s>"), (closed, "<end>"), ({"default": closed}, "<end>")]:
            self.use(template)
            self.assert_answers(record, [" a</s>" if template is INST else "a<end>"] * 2)
            self.convert([record], "--output", f"{self.data}/val")
            saved = AutoTokenizer.from_pretrained(self.folder / self.data)
            self.assertEqual(saved.eos_token, end)
            for prompts in (False, True):
                one, other = (
                    tokenizer.apply_chat_template(record["messages"], add_generation_prompt=prompts, return_dict=False)
                    for tokenizer in (saved, self.tokenizer)
                )
                self.assertEqual(one, other)

    def test_one_output_has_one_end_token(self):
        self.use(PLAIN)
        records = [{"prompt": "q", "completion": "a"}, chat("q", "a")]
        self.assertIn("a.jsonl:2: the chat template ends answers with <end>", self.convert(records, status=2))
        self.convert(records, "--eos", "<end>")
        self.assertEqual(self.marked(), ["<s>q«a<end>»", "<turn>user\nq<end>\n<turn>assistant\n«a<end>»\n"])

    def test_a_folder_gains_a_template_but_never_changes_it(self):
        self.use(None)
        self.convert([{"text": "t"}], "--eos", "<end>")
        output = ["--output", f"{self.data}/chats"]
        self.use(PLAIN)
        self.convert([chat("q", "a")], *output)
        self.use(CHATML)
        self.assertIn("data1: this has another chat template", self.convert([chat("q", "a")], *output, status=2))
        self.assertEqual(AutoTokenizer.from_pretrained(self.folder / "data1").chat_template, PLAIN)
