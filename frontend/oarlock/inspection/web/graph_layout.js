// Places the graph from top to bottom. An open module is a box that is laid out by itself, and
// then stands in its parent as one item.

const CHARACTER_WIDTH = 7.2;
const SMALL_CHARACTER_WIDTH = 6.1;
const LONGEST_LABEL = 34;
const ITEM_HEIGHT = 36;
const GAP = { x: 14, y: 20 };
const PADDING = { x: 16, top: 28, bottom: 12 };

/** Returns the root's item, and the edges between the items that are not open. */
function layOutGraph(model, describe) {
  const newItem = (fields, parent) => {
    const item = { ...fields, parent, items: [], sources: new Set() };
    parent?.items.push(item);
    return item;
  };
  const boxes = new Map([[model.root, newItem({ module: model.root, isOpen: true })]]);
  const boxOf = (module) => {
    if (!boxes.has(module)) {
      const parent = boxOf(module.parent);
      boxes.set(module, parent.isOpen ? newItem({ module, isOpen: module.isOpen }, parent) : parent);
    }
    return boxes.get(module);
  };

  const leaves = [];
  const edges = [];
  for (const node of model.data.graph) {
    const box = boxOf(model.moduleOf(node.place));
    const leaf = box.isOpen ? newItem({ node }, box) : box;
    leaves.push(leaf);
    leaf.readsFrom ??= new Set([leaf]);
    for (const source of node.inputs.map((number) => leaves[number])) {
      if (leaf.readsFrom.has(source)) continue;
      leaf.readsFrom.add(source);
      edges.push([source, leaf]);
      orderSiblings(source, leaf);
    }
  }
  const root = boxes.get(model.root);
  measure(root, describe);
  settle(root, 0, 0);
  return { root, edges };
}

/** An edge orders the two siblings that hold its ends. */
function orderSiblings(source, target) {
  const holders = new Map();
  for (let item = source; item.parent; item = item.parent) holders.set(item.parent, item);
  let item = target;
  while (!holders.has(item.parent)) item = item.parent;
  item.sources.add(holders.get(item.parent));
}

function measure(item, describe) {
  [item.title, item.subtitle] = describe(item).map((text) => clipped(text, LONGEST_LABEL));
  const widths = [item.title.length * CHARACTER_WIDTH, item.subtitle.length * SMALL_CHARACTER_WIDTH];
  item.width = (item.isOpen ? widths[0] + widths[1] + 8 : Math.max(...widths)) + 20;
  item.height = ITEM_HEIGHT;
  if (!item.isOpen) return;

  for (const inner of item.items) measure(inner, describe);
  const rows = rowsOf(item.items);
  const widthOf = (row) => total(row, (inner) => inner.width + GAP.x) - GAP.x;
  item.width = Math.max(item.width, largest(rows, widthOf) + 2 * PADDING.x);
  let y = PADDING.top;
  for (const row of rows) {
    // Under their sources, so that few edges cross.
    const pull = (inner) => {
      const placed = [...inner.sources].filter((source) => source.x !== undefined);
      return total(placed, (source) => source.x + source.width / 2) / placed.length || item.width / 2;
    };
    const pulls = new Map(row.map((inner) => [inner, pull(inner)]));
    let x = (item.width - widthOf(row)) / 2;
    for (const inner of row.sort((a, b) => pulls.get(a) - pulls.get(b))) {
      Object.assign(inner, { x, y, isAlone: row.length === 1 });
      x += inner.width + GAP.x;
    }
    y += largest(row, (inner) => inner.height) + GAP.y;
  }
  item.height = Math.max(y - GAP.y + PADDING.bottom, ITEM_HEIGHT);
}

/** A module that is called twice closes a cycle, so only edges from earlier items count. */
function rowsOf(items) {
  const ranks = new Map();
  for (const item of items) {
    ranks.set(item, largest([...item.sources], (source) => (ranks.get(source) ?? -1) + 1));
  }
  const rows = [];
  for (const [item, rank] of ranks) (rows[rank] ??= []).push(item);
  return rows;
}

/** From positions within the parent to positions on the page. */
function settle(item, left, top) {
  item.x = left + (item.x ?? 0);
  item.y = top + (item.y ?? 0);
  for (const inner of item.items) settle(inner, item.x, item.y);
}

/** An edge that passes other rows bows out to the side of them, if it has a side to arrive at. */
function edgePath(source, target) {
  const [x0, y0] = [source.x + source.width / 2, source.y + source.height];
  const [x1, y1] = [target.x + target.width / 2, target.y];
  const drop = y1 - y0;
  const isLong = drop < 0 || drop > 2 * (PADDING.top + GAP.y) + ITEM_HEIGHT;
  const passesARow = source.parent === target.parent && drop > ITEM_HEIGHT + GAP.y;
  if (drop > 0 && !(target.isAlone && (isLong || passesARow))) {
    return { d: `M${x0} ${y0}C${x0} ${y0 + drop / 2} ${x1} ${y1 - drop / 2} ${x1} ${y1}`, isLong };
  }
  const side = x0 < x1 + 1 ? -1 : 1;
  const [from, to] = [source, target].map((item) => [
    item.x + (side > 0 ? item.width : 0),
    item.y + item.height / 2,
  ]);
  const outermost = side > 0 ? Math.max(from[0], to[0]) : Math.min(from[0], to[0]);
  const x = outermost + side * Math.min(30 + Math.abs(drop) / 3, 170);
  const stub = `M${to[0] + side * 26} ${to[1] - 12}Q${to[0] + side * 20} ${to[1]} ${to}`;
  return { d: `M${from}C${x} ${from[1]} ${x} ${to[1]} ${to}`, isLong, stub };
}
