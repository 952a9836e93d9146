// The page's address names the pool after its "#", and may name a node: #llama&node=gpu-3.

const NODE = "&node=";

export const addressOf = (model, node = "") =>
  `#${encodeURIComponent(model)}${node && NODE + encodeURIComponent(node)}`;

export function named() {
  const [model, node = ""] = location.hash.slice(1).split(NODE).map(decoded);
  return { model, node };
}

function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text; // typed by hand, with a bare "%"
  }
}
