// Prints what transformers.js makes of a folder. Its input is a JSON request.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const library = createRequire(`${process.env.NODE_PATH}/`)("@huggingface/transformers");
const { folder, kind, dtype = "fp32", audio, chat, text, tensors, output, settings } = JSON.parse(
  readFileSync(0),
);
library.env.allowRemoteModels = false;

function tensor({ type, data, dims }) {
  const kinds = { int64: () => BigInt64Array.from(data, BigInt), bool: () => Uint8Array.from(data) };
  return new library.Tensor(type, kinds[type]?.() ?? Float32Array.from(data), dims);
}

async function inputs() {
  if (tensors) {
    return Object.fromEntries(Object.entries(tensors).map(([name, each]) => [name, tensor(each)]));
  }
  if (audio) {
    return (await library.AutoProcessor.from_pretrained(folder))(Float32Array.from(audio));
  }
  const tokenizer = await library.AutoTokenizer.from_pretrained(folder);
  return chat
    ? tokenizer.apply_chat_template(chat, { add_generation_prompt: true, return_dict: true })
    : tokenizer(text);
}

const model = await library[kind].from_pretrained(folder, { dtype });
const given = await inputs();
const result = output
  ? (await model(given))[output].tolist()
  : (await model.generate({ ...given, ...settings })).tolist()[0].map(Number);
console.log(JSON.stringify(result));
