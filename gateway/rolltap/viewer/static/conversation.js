// Draws messages, with their reasoning, tool calls and images.

import { request } from "./api.js";
import { fill, h } from "./dom.js";
import { jsonView, longText, tag } from "./widgets.js";

// An image needs the admin key, which an <img> cannot send. So it is fetched, once.
const pictures = new Map();

export function picture(digest) {
  if (!pictures.has(digest)) {
    pictures.set(digest, request("image", { digest }).then((response) => response.blob()).then(URL.createObjectURL));
  }
  const frame = h("div.picture");
  const enlarge = { title: "Show at full size", onclick: () => frame.classList.toggle("whole") };
  pictures.get(digest).then(
    (src) => fill(frame, h("button", enlarge, h("img", { src, alt: `Image ${digest.slice(0, 12)}` }))),
    (error) => {
      pictures.delete(digest);
      fill(frame, h("span.bad", error.message));
    },
  );
  return frame;
}

/**
 * Draw messages. `keep` is this conversation's own keeper.
 * `note(index)` gives what to show beside a role, and `footer(index)` what to show below a message.
 */
export function conversation(messages, keep, note = () => null, footer = () => null) {
  const calls = new Map();
  return h("div.conversation", messages.map((message, index) => {
    for (const call of message.tool_calls ?? []) calls.set(call.id, call.function.name);
    const name = message.name ?? calls.get(message.tool_call_id);
    return h("article.message", { "data-role": message.role },
      h("header",
        h("span.role", message.role),
        name && h("span.mono.muted", name),
        message.malformed_call && tag("its tool call could not be parsed"),
        h("span.note.end", note(index)),
      ),
      keep(index, message, () => content(message)),
      footer(index),
    );
  }));
}

function content({ content, reasoning_content, tool_calls = [] }) {
  const parts = typeof content === "string" ? [{ type: "text", text: content }] : content;
  const shown = [
    reasoning_content && h("details.reasoning", { open: true }, h("summary", "Reasoning"), longText(reasoning_content)),
    ...parts.map((part) => (part.type === "image" ? picture(part.digest) : part.text && longText(part.text))),
    ...tool_calls.map(({ function: call }) => h("div.call", h("b.mono", call.name), jsonView(call.arguments))),
  ].filter(Boolean);
  return shown.length ? shown : h("span.muted", "(empty)");
}
