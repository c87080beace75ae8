// The graph after the graph passes, folded by module.

const FIRST_ITEMS = 24;
const MOST_LONG_EDGES = 2;
const GRAPH_MARGIN = 130;

class GraphView {
  constructor(model, colours) {
    this.model = model;
    this.colours = colours;
    this.zoom = 1;
    this.legend = html("div", { class: "legend" });
    this.scroller = html("div", { class: "scroller" });
    const recolour = (choice) => {
      model.colouring = choice;
      model.announce();
    };
    const zoomBy = (factor) => () => {
      this.zoom = Math.min(Math.max(this.zoom * factor, 0.1), 2);
      this.update();
    };
    const toolbar = html(
      "div",
      { class: "toolbar" },
      html("label", {}, "Colour by", chooser("Colour by", colours.choices, "precision", recolour)),
      this.legend,
      html("span", { class: "faint" }, "Double-click opens or folds a module"),
      button("−", zoomBy(0.8), { "aria-label": "Zoom out" }),
      button("+", zoomBy(1.25), { "aria-label": "Zoom in" }),
    );
    this.element = html("div", {}, toolbar, this.scroller);
    this.openFirstModules();
  }

  /** The way down to the first of the repeated layers, and as much of it as a screen holds. */
  openFirstModules() {
    const biggest = (module) =>
      module.children.reduce((a, b) => (b.nodes.length > 1.2 * a.nodes.length ? b : a));
    let shown = this.model.root.children.length;
    for (let module = this.model.root; module.children.length; ) {
      module = biggest(module);
      const isList = module.children.every((child) => /^\d+$/.test(child.name));
      shown += isList ? 1 : module.children.length;
      if (!module.children.length || shown > FIRST_ITEMS) break;
      module.isOpen = true;
    }
  }

  describe({ module, node, isOpen }) {
    if (node) return [node.op, this.model.colouring === "sharding" ? node.split : node.type];
    const seconds = total(module.steps, (step) => step.seconds);
    const moved = unique(module.steps.filter((s) => s.kind === "collective").map((s) => s.name));
    const telling = module.nodes.find((each) => each.is_product) ?? module.nodes[0];
    const ops = module.children.length ? counted(module.nodes.length, "op") : telling?.op;
    const showsTraffic = this.model.colouring === "sharding" && moved.length;
    const parts = [!isOpen && (showsTraffic ? moved.join(", ") : ops), seconds && duration(seconds)];
    // A number alone says little.
    const title = /^\d+$/.test(module.name) ? module.path.split(".").slice(-2).join(".") : module.name;
    return [title, parts.filter(Boolean).join(" · ")];
  }

  isChosen({ module, node }) {
    const { selection } = this.model;
    if (selection.module) return module === selection.module;
    if (node) return selection.places.has(node.place);
    return !module.isOpen && module.places.some((place) => selection.places.has(place));
  }

  update() {
    const { root, edges } = layOutGraph(this.model, (item) => this.describe(item));
    const [width, height] = [root.width + 2 * GRAPH_MARGIN, root.height];
    const arrow = svg(
      "marker",
      { id: "arrow", viewBox: "0 0 6 6", refX: 6, refY: 3, markerWidth: 6, markerHeight: 6,
        markerUnits: "userSpaceOnUse", orient: "auto" },
      svg("path", { d: "M0 0L6 3L0 6z" }),
    );
    const items = (item) => item.items.flatMap((inner) => [inner, ...items(inner)]);
    const [open, closed] = [true, false].map((is) => items(root).filter((i) => !!i.isOpen === is));
    const longEdges = new Map();
    const picture = svg(
      "svg",
      { viewBox: `${-GRAPH_MARGIN} 0 ${width} ${height}`, width: width * this.zoom,
        height: height * this.zoom },
      arrow,
      open.map((item) => this.drawItem(item)),
      edges.map(([source, target]) => this.drawEdge(source, target, longEdges)),
      closed.map((item) => this.drawItem(item)),
    );
    this.legend.replaceChildren(...this.colours.legend());
    this.scroller.replaceChildren(picture);
    this.reveal(picture.querySelector(".node.chosen > .title"));
  }

  /** Opening a module moves it sideways, so even one that was clicked here may leave the view. */
  reveal(title) {
    if (!title) return;
    const [box, frame] = [title, this.scroller].map((each) => each.getBoundingClientRect());
    const isLow = box.top > frame.bottom - (this.model.selection.origin === "graph" ? 0 : 200);
    if (box.top < frame.top || isLow) this.scroller.scrollTop += box.top - frame.top - 120;
    if (box.left < frame.left || box.right > frame.right) {
      this.scroller.scrollLeft += box.left - frame.left - frame.width / 3;
    }
  }

  /** A mask that every layer reads would bury the graph, so its later edges are only stubs. */
  drawEdge(source, target, longEdges) {
    const { d, isLong, stub } = edgePath(source, target);
    const kind = this.isChosen(source) || this.isChosen(target) ? "chosen" : isLong ? "long" : "";
    if (isLong) longEdges.set(source, (longEdges.get(source) ?? 0) + 1);
    const isStub = stub && kind === "long" && longEdges.get(source) > MOST_LONG_EDGES;
    return svg("path", { class: `edge ${kind}`, d: isStub ? stub : d, "marker-end": "url(#arrow)" });
  }

  drawItem(item) {
    const { model, colours } = this;
    const { module, node, isOpen, width, height } = item;
    const label = node ? colours.ofNode(node) : colours.ofModule(module);
    // The first click draws the graph anew, so there is no element to receive a `dblclick`.
    const click = (event) => {
      if (node) model.selectPlaces([node.place], "graph");
      else if (event.detail === 2) model.toggle(module, "graph");
      else model.selectModule(module, "graph");
    };
    const tip = () =>
      node ? [model.describe(node.place), node.type, label, node.sharding] : [module.path, label];
    const isInset = isOpen && [...module.lineage()].length % 2;
    const kinds = ["node", module && "module", isOpen && "open", isInset && "inset",
      this.isChosen(item) && "chosen"];
    const centred = { x: width / 2, "text-anchor": "middle" };
    const places = isOpen
      ? [{ x: 8, y: 16 }, { x: width - 8, y: 16, "text-anchor": "end" }]
      : [{ ...centred, y: 15 }, { ...centred, y: 29 }];
    return svg(
      "g",
      { class: kinds.filter(Boolean).join(" "), transform: `translate(${item.x} ${item.y})`,
        style: { "--colour": colours.colour(label) }, on: { click }, tip: isOpen ? null : tip },
      svg("rect", { class: "box", width, height, rx: node ? 16 : 4 }),
      svg("text", { class: "title", ...places[0] }, item.title),
      svg("text", { class: "small", ...places[1] }, item.subtitle),
    );
  }
}
