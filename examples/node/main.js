// Embeds, misses a deadline and cancels.
import { Producer, vectorsOf } from "./encoderq.js";

const url = process.env.ENCODERQ_REDIS ?? "redis://localhost:6379/0";
const producer = await Producer.connect(url, "all-MiniLM-L6-v2");
try {
  const texts = ["My internet is down", "The router has no connection"];
  const request = producer.submit({ task: "embed", texts, allotted_ms: 30_000 });
  const [first, second] = vectorsOf(await request.reply);
  const cosine = first.reduce((sum, value, n) => sum + value * second[n], 0);
  console.log(`embed: ${first.length} dimensions, cosine ${cosine.toFixed(4)}`);

  const tooMuch = Array(4000).fill("far more work than fits in the budget ".repeat(30));
  const late = producer.submit({ task: "embed", texts: tooMuch, allotted_ms: 50 });
  console.log(`deadline: ${(await late.reply).status}`);

  const unwanted = producer.submit({ task: "embed", texts: tooMuch });
  await producer.cancel(unwanted.id);
  console.log(`cancel: ${(await unwanted.reply).status}`);
} finally {
  producer.close();
}
