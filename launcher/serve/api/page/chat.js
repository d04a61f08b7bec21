// The chat. What the model writes is only ever added as text, never as markup.

import { events, request } from "./api.js";

const [messages, form, question, send, stop, clear] = ["messages", "ask", "question", "send", "stop", "clear"].map(
  (id) => document.getElementById(id),
);
let history = [];
let answering = null;

function add(parent, tag, className, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

// Scrolls along with a change, unless the reader has scrolled back.
function follow(change) {
  const atEnd = messages.scrollHeight - messages.scrollTop - messages.clientHeight < 40;
  change();
  if (atEnd) messages.scrollTop = messages.scrollHeight;
}

function summary(usage, finish, began, first) {
  const seconds = (performance.now() - first) / 1000;
  const parts = [`${usage.completion_tokens} tokens`, `first after ${((first - began) / 1000).toFixed(1)} s`];
  if (usage.completion_tokens > 1 && seconds > 0.05) {
    parts.push(`${((usage.completion_tokens - 1) / seconds).toFixed(1)} tokens/s`);
  }
  if (finish === "length") parts.push("the context is full");
  return parts.join(" · ");
}

async function ask(text) {
  const conversation = history;
  const asked = { role: "user", content: text };
  add(messages, "div", "message user", text);
  const answer = add(messages, "div", "message assistant");
  const thinking = Object.assign(add(answer, "details", "thinking"), { hidden: true });
  add(thinking, "summary", "", "Reasoning");
  const [reasoning, content, note] = [add(thinking, "div", ""), add(answer, "div", "content"), add(answer, "div", "note")];
  messages.scrollTop = messages.scrollHeight;

  answering = new AbortController();
  [send.hidden, stop.hidden] = [true, false];
  const body = { messages: [...conversation, asked], temperature: 0.7, stream: true, stream_options: { include_usage: true } };
  const began = performance.now();
  let first = null;
  let finish = null;
  try {
    const options = { method: "POST", body: JSON.stringify(body), signal: answering.signal };
    for await (const { choices, usage } of events(await request("v1/chat/completions", options))) {
      const delta = choices[0]?.delta ?? {};
      finish = choices[0]?.finish_reason ?? finish;
      if (delta.content || delta.reasoning_content || finish) first ??= performance.now();
      follow(() => {
        if (delta.content) content.append(delta.content);
        if (delta.reasoning_content) reasoning.append(delta.reasoning_content);
        thinking.hidden = !reasoning.hasChildNodes();
        if (usage) note.textContent = summary(usage, finish, began, first);
      });
    }
  } catch (error) {
    const stopped = error.name === "AbortError";
    follow(() => Object.assign(note, stopped ? { textContent: "Stopped" } : { textContent: error.message, className: "note error" }));
    if (!stopped && !content.textContent) question.value ||= text;
  }
  if (content.textContent) conversation.push(asked, { role: "assistant", content: content.textContent });
  answering = null;
  [send.hidden, stop.hidden] = [false, true];
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  const text = question.value.trim();
  if (!text || answering) return;
  question.value = "";
  ask(text);
});
question.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
});
stop.addEventListener("click", () => answering?.abort());
clear.addEventListener("click", () => {
  answering?.abort();
  history = [];
  messages.replaceChildren();
  question.focus();
});
