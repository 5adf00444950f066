// Usage: node main.js BASE_URL AUDIO_FILE TEXT...
import { createReadStream } from "node:fs";
import OpenAI from "openai";

const [baseURL, audio, ...input] = process.argv.slice(2);
const client = new OpenAI({ baseURL, apiKey: "KEY" });

const { data } = await client.embeddings.create({ model: "all-MiniLM-L6-v2", input });
const file = createReadStream(audio);
const { text } = await client.audio.transcriptions.create({ model: "whisper-tiny", file });
const refusal = await client.embeddings
  .create({ model: "unknown", input })
  .catch((error) => [error.status, error.code]);

console.log(JSON.stringify({ vectors: data.map((each) => each.embedding), text, refusal }));
