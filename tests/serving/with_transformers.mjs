// Prints the tokens that transformers.js generates from a folder. Its input is a JSON request.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";

const library = createRequire(`${process.env.NODE_PATH}/`)("@huggingface/transformers");
const { folder, kind, dtype = "fp32", audio, chat, text, settings } = JSON.parse(readFileSync(0));
library.env.allowRemoteModels = false;

const model = await library[kind].from_pretrained(folder, { dtype });
let given;
if (audio) {
  const processor = await library.AutoProcessor.from_pretrained(folder);
  given = await processor(Float32Array.from(audio));
} else {
  const tokenizer = await library.AutoTokenizer.from_pretrained(folder);
  given = chat
    ? tokenizer.apply_chat_template(chat, { add_generation_prompt: true, return_dict: true })
    : tokenizer(text);
}
const tokens = await model.generate({ ...given, ...settings });
console.log(JSON.stringify(tokens.tolist()[0].map(Number)));
