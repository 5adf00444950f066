// A producer for encoderq's native protocol. docs/protocol.md has the fields.
import { randomUUID } from "node:crypto";
import { decode, encode } from "@msgpack/msgpack";
import { createClient, RESP_TYPES } from "redis";

export class Producer {
  #stream;
  #sender;
  #reader;
  // All replies come to one list, so one blocked connection serves any number of requests.
  #inbox = randomUUID();
  #waiting = new Map();

  static async connect(url, model) {
    const producer = new Producer();
    const open = () =>
      createClient({ url, socket: { reconnectStrategy: false } })
        .on("error", (error) => producer.#failAll(error))
        .connect();
    producer.#stream = `encoderq:requests:${model}:live`;
    producer.#sender = await open();
    producer.#reader = await open();
    producer.#read().catch((error) => producer.#failAll(error));
    return producer;
  }

  /** Gives the request's `id`, and a promise of its `reply`, whatever status that has. */
  submit(fields) {
    const id = randomUUID();
    let timer;
    const reply = new Promise((resolve, reject) => {
      this.#waiting.set(id, { resolve, reject });
      if (!this.#reader.isReady) throw new Error("the connection to Redis is closed");
      // A worker says timed_out only when it reaches the request, so the caller keeps time too.
      if (fields.allotted_ms) {
        timer = setTimeout(resolve, fields.allotted_ms, { id, status: "timed_out" });
      }
      const request = Buffer.from(encode({ ...fields, id, reply_to: this.#inbox }));
      this.#sender.xAdd(this.#stream, "*", { request }).catch(reject);
    }).finally(() => {
      clearTimeout(timer);
      this.#waiting.delete(id);
    });
    return { id, reply };
  }

  async cancel(id) {
    await this.#sender.xAdd("encoderq:cancels", "*", { id });
  }

  close() {
    for (const client of [this.#reader, this.#sender]) if (client.isOpen) client.destroy();
  }

  async #read() {
    const binary = this.#reader.withTypeMapping({ [RESP_TYPES.BLOB_STRING]: Buffer });
    for (;;) {
      const popped = await binary.blPop(`encoderq:replies:${this.#inbox}`, 2);
      const reply = popped && decode(popped.element);
      this.#waiting.get(reply?.id)?.resolve(reply);
    }
  }

  #failAll(error) {
    for (const { reject } of this.#waiting.values()) reject(error);
  }
}

/** The vectors of an `embed` reply, as one Float32Array for each text. */
export function vectorsOf(reply) {
  if (reply.status !== "ok") throw new Error(reply.error?.message ?? reply.status);
  const { shape: [rows, width], data } = reply.result.vectors;
  // A copy, because floats must be aligned and bytes inside a message are not.
  const floats = new Float32Array(new Uint8Array(data).buffer);
  return Array.from({ length: rows }, (_, row) => floats.subarray(row * width, (row + 1) * width));
}
