"""The part of tokenize_text.py that turns conversations into tokens, and finds those that the assistant writes."""

import itertools
import json
import multiprocessing
import os
import re
import shutil
import struct
import sys
import tempfile
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell one half of a surrogate pair

# The fields that make a record a conversation. The first form that a record has is the one that is read.
FORMS = [("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output")]
OPTIONAL_FIELDS = ("system", "tools", "input", "history")
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")}
ROLES |= {"human": "user", "gpt": "assistant", "observation": "tool"}  # ShareGPT's names
MARK = re.compile(r"(@@7391:\d+\.\d+@@)")  # in ASCII and without letters, so that no filter of a template respells it
TARGET = 1 << 31  # the bit of a stored token that makes it a target
NO_TARGET = "this has no answer to learn, and is left out"

# Numbers of conversations.
BEFORE_WORKERS = 2048  # that are encoded in the time that a worker process takes to start
TASK = 64  # that a worker takes at once
WORKERS = min(os.cpu_count() or 1, 32)  # since one process reads for them all


class InputError(Exception):
    """An argument or a file is wrong."""


# ---- Records to conversations

Message = dict[str, Any]  # as chat templates take it


class Conversation(NamedTuple):
    place: str
    messages: list[Message]
    answers: list[int]  # which of the messages are to be learned
    tools: list[dict[str, Any]] | None = None
    is_raw: bool = False  # a prompt and a completion as two strings, which go through no template
    has_text: bool = False  # whether the record could be read as plain text too


def form_of(record: object) -> tuple[str, ...]:
    """It is empty if the record is no conversation."""
    fields = record if isinstance(record, dict) else {}
    return next((form for form in FORMS if all(fields.get(name) is not None for name in form)), ())


def parsed(value: Any) -> Any:
    """OpenAI's files and Parquet's columns keep nested values as JSON in a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        return value


def objects_in(value: object, name: str) -> list[dict[str, Any]]:
    items = parsed(value)
    if isinstance(items, list):
        items = list(map(parsed, items))
        if all(isinstance(item, dict) for item in items):
            return items
    raise InputError(f'"{name}" must be a list of objects, and is {value!r:.60}')


def string_in(record: dict[str, Any], name: str) -> str:
    text = record.get(name, "")
    if not isinstance(text, str):
        raise InputError(f'"{name}" must be a string, and is {text!r:.60}')
    return text


def is_text_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type", "text") == "text" and isinstance(part.get("text"), str)


def tool_call_of(call: dict[str, Any]) -> dict[str, Any]:
    """Templates expect the arguments as an object, and most would quote a string of JSON a second time."""
    if isinstance(call.get("function"), dict):
        return call | {"function": tool_call_of(call["function"])}
    if not isinstance(call.get("name"), str):
        raise InputError(f'a tool call needs a "name", and this is {call!r:.60}')
    return call | {"arguments": parsed(call["arguments"])} if "arguments" in call else call


def message_of(given: Message) -> Message:
    names = {"from": "role", "value": "content"} if given.get("role") is None else {}
    message = {names.get(name, name): field for name, field in given.items() if field is not None}
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or role not in ROLES:
        raise InputError(f"a message has the role {role!r:.40}, which is none of {', '.join(ROLES)}")
    message["role"] = ROLES[role]
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = list(map(tool_call_of, objects_in(calls, "tool_calls")))
    is_tool_data = message["role"] in ("tool", "ipython") and content is not None
    if isinstance(content, list) and all(map(is_text_part, content)) and (content or not is_tool_data):
        message["content"] = "".join(part["text"] for part in content)
    elif not (isinstance(content, str) or is_tool_data or (calls and content is None)):
        raise InputError(f"a message's content must be a string or a list of text parts, and is {content!r:.60}")
    return message


def messages_in(record: dict[str, Any], name: str, role: str | None = None) -> list[Message]:
    """With a role, the field may also be the text of one message."""
    if role and isinstance(record[name], str):
        return [{"role": role, "content": record[name]}]
    return list(map(message_of, objects_in(record[name], name)))


def alpaca_messages(record: dict[str, Any]) -> list[Message]:
    history = record.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError(f'"history" must be a list of [question, answer], and is {history!r:.60}')
    question = "\n\n".join(filter(None, (string_in(record, "instruction"), string_in(record, "input"))))
    texts = itertools.chain(*history, (question, string_in(record, "output")))
    roles = itertools.cycle(("user", "assistant"))
    return [message_of({"role": next(roles), "content": text}) for text in texts]


def conversation_of(place: str, given: dict[str, Any]) -> Conversation:
    record = {name: field for name, field in given.items() if field is not None}
    form = form_of(record)
    try:
        if form == ("prompt", "completion"):
            prompt, rest = messages_in(record, "prompt", "user"), messages_in(record, "completion", "assistant")
        else:
            prompt, rest = [], alpaca_messages(record) if "instruction" in form else messages_in(record, form[0])
        system = string_in(record, "system")
        if system and all(message["role"] != "system" for message in prompt + rest):
            prompt.insert(0, {"role": "system", "content": system})
        tools = objects_in(record.get("tools") or [], "tools") or None
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    turns = enumerate(rest, len(prompt))
    answers = [number for number, turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0]
    is_raw = "prompt" in form and all(isinstance(record[name], str) for name in form) and not (system or tools)
    return Conversation(place, prompt + rest, answers, tools, is_raw, "text" in record)


# ---- Conversations to their text, and where the answers lie in it
#
# A template may rewrite earlier turns once later ones follow, and an answer may repeat any text. So the conversation is
# rendered a second time with a mark after each message, and only what the template writes after a mark is compared.

Span = tuple[int, int]  # from, and up to


def mark_of(message: int, call: int = 0) -> str:
    return f"@@7391:{message}.{call}@@"


def with_marked_name(call: dict[str, Any], mark: str) -> dict[str, Any]:
    if isinstance(call.get("function"), dict):
        return call | {"function": with_marked_name(call["function"], mark)}
    return call | {"name": call["name"] + mark}


def with_marks(message: Message, number: int) -> tuple[Message, list[str]]:
    """Also returns the marks. Templates trim texts and test for empty ones, and a mark must change neither."""
    if calls := message.get("tool_calls"):
        marks = [mark_of(number, call) for call in range(len(calls))]
        return message | {"tool_calls": list(map(with_marked_name, calls, marks))}, marks
    content = message["content"]
    if not isinstance(content, str) or not (end := len(content.rstrip())):
        return message, []
    return message | {"content": content[:end] + mark_of(number) + content[end:]}, [mark_of(number)]


def render(tokenizer: Any, messages: list[Message], tools: object = None, prompts: bool = False) -> str:
    try:
        text = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=prompts, tokenize=False)
    except Exception as error:  # a template can raise anything
        raise InputError(f"the chat template fails: {escaped(str(error))}") from error
    return HALF_A_CHARACTER.sub("\ufffd", text)


def find_turn_end(tokenizer: Any) -> str:
    """Of the tokens that follow both a last answer and an earlier one: the end token, or else the first special one."""
    if not tokenizer.chat_template:
        raise InputError(
            "this is a conversation, but the tokenizer has no chat template. Use an instruction-tuned model's "
            "tokenizer, put a chat_template.jinja in this one's folder, or read a field as plain text with --json-key"
        )
    messages = [{"role": role, "content": mark_of(number)} for number, role in enumerate(("user", "assistant") * 2)]
    text = render(tokenizer, messages)
    closing = os.path.commonprefix([text.partition(mark_of(number))[2] for number in (1, 3)])
    if tokenizer.eos_token and tokenizer.eos_token in closing:
        return str(tokenizer.eos_token)
    found = [one for one in tokenizer.added_tokens_decoder.values() if one.content.strip() and one.content in closing]
    if not found:
        raise InputError("the chat template ends answers with no special token, so a model could not learn to stop")
    return str(min(found, key=lambda one: (not one.special, closing.index(one.content), -len(one.content))).content)


def adopt_turn_end(tokenizer: Any) -> None:
    """Makes the token that ends turns the end token, where a model stops. The template still writes what it did."""
    before, templates = tokenizer.eos_token, tokenizer.chat_template
    tokenizer.eos_token = find_turn_end(tokenizer)

    def pinned(source: str) -> str:
        is_changed = before != tokenizer.eos_token and "eos_token" in source
        return f"{{% set eos_token = {before or ''!r} %}}\n{source}" if is_changed else source

    is_named = isinstance(templates, dict)
    tokenizer.chat_template = {name: pinned(one) for name, one in templates.items()} if is_named else pinned(templates)


class Rendering:
    """A conversation's text, and where its messages are. The tokenizer's end token must be the one that ends turns."""

    def __init__(self, tokenizer: Any, conversation: Conversation) -> None:
        self.tokenizer, self.tools = tokenizer, conversation.tools
        self.text = render(tokenizer, conversation.messages, self.tools)
        marked = [with_marks(message, number) for number, message in enumerate(conversation.messages)]
        self.messages, self.marks = [message for message, _ in marked], [marks for _, marks in marked]
        parts = MARK.split(render(tokenizer, self.messages, self.tools))
        if "".join(parts[::2]) != self.text:
            raise InputError("the chat template rewrites the messages, so the answers cannot be found with certainty")
        self.places: dict[str, list[int]] = {}  # of each mark in the text, wherever the template writes it
        for mark, place in zip(parts[1::2], itertools.accumulate(map(len, parts[::2])), strict=False):
            self.places.setdefault(mark, []).append(place)

    def after_last_mark(self, count: int, prompts: bool) -> tuple[int, str]:
        """Renders the first messages alone. Returns their last mark's place in the whole text, and what follows it."""
        *before, tail = MARK.split(render(self.tokenizer, self.messages[:count], self.tools, prompts))
        places = self.places.get(before[-1], []) if before else [0]
        if len(places) != 1:
            raise InputError("the template drops or repeats the text next to it")
        return places[0], tail

    def find_start(self, number: int) -> int:
        if number:
            place, prompt = self.after_last_mark(number, prompts=True)
        else:  # transformers renders no empty conversation, but only the template's own text comes before this turn
            question = [{"role": "user", "content": "a"}]
            prompt = render(self.tokenizer, question, prompts=True).removeprefix(render(self.tokenizer, question))
            place = self.text.find(prompt)
            if not prompt or place < 0:
                raise InputError("it answers nothing, and the template has no header for it")
        if not self.text.startswith(prompt, place):
            raise InputError(f"the template prompts for it with {prompt[-60:]!r}, but does not write that before it")
        return place + len(prompt)

    def find_answer(self, number: int) -> Span:
        start, ending, marks = self.find_start(number), self.tokenizer.eos_token, self.marks[number]
        calls = self.messages[number].get("tool_calls")
        own = [self.places.get(mark, [-1])[0] for mark in marks]
        if any(place < start for place in own):
            raise InputError(f"the template does not write its {'tool calls' if calls else 'text'} after the prompt")
        end = self.text.find(ending, max(own, default=start))
        later = (place for others in self.marks[number + 1 :] for mark in others for place in self.places.get(mark, []))
        is_ended = end >= 0 and not any(start < place <= end for place in later)
        if is_ended and calls:  # whose arguments follow the last mark, and which may have an end token of their own
            if ending in json.dumps(self.messages[number], ensure_ascii=False, default=str):
                raise InputError(f"it has both a tool call and the text {ending}")
            place, tail = self.after_last_mark(number + 1, prompts=False)
            is_ended = tail.startswith(self.text[place : end + len(ending)])
        if not is_ended:
            raise InputError(f"the template does not end it with {ending}")
        return start, end + len(ending)

    def list_omissions(self) -> Iterator[str]:
        for message, marks in zip(self.messages, self.marks, strict=True):
            if any(mark not in self.places for mark in marks):
                yield f"the chat template leaves out a message with the role {message['role']}"
        if self.tools and MARK.sub("", render(self.tokenizer, self.messages)) == self.text:
            yield 'the chat template ignores "tools"'


# ---- Conversations to tokens and targets


class Example(NamedTuple):
    place: str
    tokens: "array[int]"  # with the bit TARGET
    targets: int
    warnings: list[str]


def opening_of(tokenizer: Any) -> list[int]:
    """What it puts before a text, such as Llama's BOS."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    return list(probe.input_ids[: len(list(itertools.takewhile(bool, probe.special_tokens_mask)))])


class ConversationEncoder:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.opening = tokenizer, opening_of(tokenizer)
        self.added = set(tokenizer.added_tokens_decoder)

    @cached_property
    def turn_end(self) -> str:
        return find_turn_end(self.tokenizer)

    def encode_text(self, text: str) -> tuple[list[int], list[Span]]:
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        return encoded.input_ids, encoded.offset_mapping

    def first_token_from(self, start: int, ids: list[int], offsets: list[Span]) -> int:
        """A token with text from both sides counts, unless it is a header that has swallowed the spaces after it."""
        first = bisect_right(offsets, start, key=lambda offset: offset[1])
        return first + (first < len(ids) and offsets[first][0] < start and ids[first] in self.added)

    def encode_raw(self, conversation: Conversation) -> tuple[list[int], list[Span], list[str]]:
        prompt, completion = (message["content"] for message in conversation.messages)
        ids, offsets = self.encode_text(HALF_A_CHARACTER.sub("\ufffd", prompt + completion))
        first = self.first_token_from(len(prompt), ids, offsets)
        if ids[first:][-1:] != [self.tokenizer.eos_token_id]:
            ids.append(self.tokenizer.eos_token_id)
        if ids[: len(self.opening)] != self.opening:
            ids, first = self.opening + ids, len(self.opening) + first
        return ids, [(first, len(ids))], []

    def encode_turns(self, conversation: Conversation) -> tuple[list[int], list[Span], list[str]]:
        """Returns the tokens, the spans of them that are answers, and warnings."""
        tokenizer = self.tokenizer
        if self.turn_end != tokenizer.eos_token:
            raise InputError(
                f"the chat template ends answers with {self.turn_end}, but this output's end token is "
                f"{tokenizer.eos_token}; give --eos '{self.turn_end}'"
            )
        rendering = Rendering(tokenizer, conversation)
        ids, offsets = self.encode_text(rendering.text)
        if getattr(tokenizer, "sanitize_control_tokens", False) and ids != tokenizer.apply_chat_template(
            conversation.messages, tools=conversation.tools, return_dict=False
        ):
            raise InputError("a message spells a control token, which this tokenizer cannot both escape and mask")
        spans = []
        for number in conversation.answers:
            try:
                start, end = rendering.find_answer(number)
                last = bisect_left(offsets, end, key=lambda offset: offset[0])
                if ids[last - 1] != tokenizer.eos_token_id:
                    raise InputError(f"the {tokenizer.eos_token} after it does not become one token")
            except InputError as error:
                raise InputError(f"message {number + 1} cannot be masked with certainty: {error}") from None
            spans.append((self.first_token_from(start, ids, offsets), last))
        return ids, spans, list(dict.fromkeys(rendering.list_omissions()))

    def encode(self, conversation: Conversation) -> Example:
        if not conversation.answers:
            return Example(conversation.place, array("I"), 0, [])
        try:
            ids, spans, warnings = (self.encode_raw if conversation.is_raw else self.encode_turns)(conversation)
        except InputError as error:
            raise InputError(f"{conversation.place}: {error}") from None
        targets = {position for first, last in spans for position in range(max(first, 1), last)}
        for position in targets:
            ids[position] |= TARGET
        if conversation.has_text:
            warnings.append('the field "text" is not read, unless you give --json-key text')
        return Example(conversation.place, array("I", ids), len(targets), warnings)


worker_encoder: ConversationEncoder  # in a worker process


def start_worker(encoder: ConversationEncoder) -> None:
    global worker_encoder
    worker_encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def encode_in_worker(conversations: list[Conversation]) -> list[Example]:
    return list(map(worker_encoder.encode, conversations))


def encode_conversations(conversations: Iterator[Conversation], tokenizer: Any) -> Iterator[Example]:
    """In their order. Templates run in Python, so it takes processes to use all cores."""
    encoder = ConversationEncoder(tokenizer)
    yield from map(encoder.encode, itertools.islice(conversations, BEFORE_WORKERS))
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn"), start_worker, (encoder,)) as pool:
        pending: deque[Future[list[Example]]] = deque()
        while task := list(itertools.islice(conversations, TASK)):
            pending.append(pool.submit(encode_in_worker, task))
            if len(pending) > 2 * WORKERS:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


# ---- The output


def write_examples(examples: Iterable[Example], data: Path) -> str:
    """Returns what the file holds. It is little-endian, and has:

    "VITCHATS", then as uint64 the version and the numbers of conversations and of tokens;
    a uint32 for each token, with the bit TARGET;
    two uint32 for each conversation: its numbers of tokens and of targets.
    """
    count = tokens = targets = longest = 0
    with data.open("wb") as out, tempfile.TemporaryFile(dir=data.parent) as table:
        out.seek(32)
        for example in examples:
            out.write(example.tokens)
            table.write(struct.pack("<II", len(example.tokens), example.targets))
            count, tokens, targets = count + 1, tokens + len(example.tokens), targets + example.targets
            longest = max(longest, len(example.tokens))
        table.seek(0)
        shutil.copyfileobj(table, out)
        out.seek(0)
        out.write(b"VITCHATS" + struct.pack("<QQQ", 1, count, tokens))
    counts = f"{counted(count, 'conversation')}, {counted(tokens, 'token')} and {counted(targets, 'target')}"
    return f"{counts}; the longest conversation has {longest:,} tokens"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def escaped(text: str) -> str:
    """With nothing that a terminal would obey or could not print, and without the brackets that mark targets."""
    text = "".join(one if one == "\n" or (one.isprintable() and one not in "⟦⟧") else ascii(one)[1:-1] for one in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def show(example: Example, tokenizer: Any) -> str:
    """Decodes the stored tokens, so that it shows what is trained on. Long stretches lose their middles."""
    left, right = ("⟦", "⟧") if (sys.stdout.encoding or "utf").lower().startswith("utf") else ("[[", "]]")
    stretches = []
    for is_target, tokens in itertools.groupby(example.tokens, lambda token: token >= TARGET):
        text = tokenizer.decode([token & ~TARGET for token in tokens], clean_up_tokenization_spaces=False)
        text = escaped(text if len(text) <= 700 else f"{text[:300]} [...] {text[-300:]}")
        stretches.append(left + text + right if is_target else text)
    if len(stretches) > 13:
        stretches[6:-6] = ["\n[...]\n"]
    return f"{example.place}, with its targets in {left} {right}:\n\n{''.join(stretches).rstrip()}\n"


def write_and_report(conversations: Iterator[Conversation], tokenizer: Any, data: Path) -> str:
    """Prints the first example, and each warning once. Returns what the file holds."""
    counts: Counter[str] = Counter()  # of each warning
    places: dict[str, str] = {}  # where each first arose

    def keep_learnable() -> Iterator[Example]:
        for example in encode_conversations(conversations, tokenizer):
            for warning in example.warnings if example.targets else [NO_TARGET]:
                counts[warning] += 1
                places.setdefault(warning, example.place)
            if example.targets:
                yield example

    examples = keep_learnable()
    first = next(examples, None)
    if first is None:
        raise InputError(f"{places[NO_TARGET]}: neither this conversation nor any other has an answer to learn")
    contents = write_examples(itertools.chain([first], examples), data)
    print(show(first, tokenizer), flush=True)
    for warning, place in places.items():
        print(f"warning: {place}: {warning} ({counted(counts[warning], 'conversation')} in all)", file=sys.stderr)
    return contents
