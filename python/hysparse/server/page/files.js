const MOST_BYTES = 32 << 20;

// As the command line reads files: UTF-8, or UTF-16 with a byte-order mark.
export async function readText(file) {
  if (file.size > MOST_BYTES) throw new Error(`${file.name} is larger than 32 MiB.`);
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.slice(0, 2).join()] ?? "utf-8";
  let text;
  try {
    text = new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    throw new Error(`${file.name} is not ${encoding.toUpperCase()} text. Attach a text file, saved as UTF-8.`);
  }
  if (text.includes("\0")) throw new Error(`${file.name} has NUL bytes: it is binary, or UTF-16 with no byte-order mark.`);
  return { name: file.name, text: text.replace(/\r\n?/g, "\n") };
}
