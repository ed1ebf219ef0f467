// Requests to start from. The page opens with the first, so it needs no tools.

const trains = {
  type: "function",
  function: {
    name: "next_train",
    description: "Find the next train to a city.",
    parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
  },
};
const lookUp = { id: "call00001", type: "function", function: { name: "next_train", arguments: '{"city": "Porto"}' } };
const city = {
  type: "object",
  properties: { city: { type: "string" }, population: { type: "integer" } },
  required: ["city", "population"],
  additionalProperties: false,
};

export const EXAMPLES = {
  Conversation: {
    messages: [
      { role: "system", content: "Answer in one sentence." },
      { role: "user", content: "What is a token?" },
      { role: "assistant", content: "A piece of text that a model reads as one unit." },
      { role: "user", content: "And a chat template?" },
    ],
  },
  "Tool call": {
    messages: [
      { role: "system", content: "You help people catch trains." },
      { role: "user", content: "When can I leave for Porto?" },
      { role: "assistant", content: "", tool_calls: [lookUp] },
      { role: "tool", tool_call_id: lookUp.id, content: "14:09, platform 3" },
      { role: "assistant", content: "At 14:09, from platform 3." },
      { role: "user", content: "Obrigado! And for Faro?" },
    ],
    tools: [trains],
  },
  "JSON schema": {
    messages: [{ role: "user", content: "Name the largest city of Portugal." }],
    response_format: { type: "json_schema", json_schema: { name: "city", schema: city } },
  },
};
