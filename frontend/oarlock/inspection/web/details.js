// What is known of the selection: its Python, ops, kernels, weights and remarks.

const MOST_DETAILS = 8;

class Details {
  constructor(model) {
    this.model = model;
    this.element = document.getElementById("details");
    this.sources = new Map(model.data.sources);
  }

  update() {
    const { selection, data } = this.model;
    if (!selection.title) {
      const hint = "Click a module, an op, a line or a kernel. Every view then shows what became of it.";
      this.element.replaceChildren(html("p", { class: "faint" }, hint));
      return;
    }
    const nodes = data.graph.filter((node) => selection.places.has(node.place));
    const steps = [...selection.steps];
    this.element.replaceChildren(
      html("h2", {}, selection.title),
      html("p", { class: "faint" }, this.work(steps)),
      ...this.section("Remarks", this.remarks()),
      ...this.section("Kernels and collectives", this.kernels(steps)),
      ...this.section("Python", this.python()),
      ...this.section("Ops", nodes.length ? [this.ops(nodes)] : []),
      ...this.section("Weights", this.weights(nodes)),
    );
    this.element.scrollTop = 0;
  }

  section(title, items) {
    const hidden = items.length - MOST_DETAILS;
    return [
      items.length > 0 && html("h3", {}, title),
      ...items.slice(0, MOST_DETAILS).map((item) => html("p", {}, item)),
      hidden > 0 && html("p", { class: "faint" }, `and ${hidden} more`),
    ].filter(Boolean);
  }

  work(steps) {
    if (!steps.length) return "No launch of the plain call computes it.";
    const [flops, seconds] = ["flops", "seconds"].map((key) => total(steps, (step) => step[key]));
    return [
      counted(steps.length, "step"),
      flops && scaled(flops, "FLOP"),
      scaled(total(steps, (step) => step.bytes), "B"),
      seconds && `${duration(seconds)}, ${percent(seconds / this.model.seconds)} of the call`,
    ].filter(Boolean).join(" · ");
  }

  kernels(steps) {
    const { model } = this;
    return [...Map.groupBy(steps, (step) => step.name)].map(([name, own]) => {
      const others = model.data.steps.filter((step) => step.name === name).length - own.length;
      const host = own.find((step) => !model.selection.places.has(step.places[0]));
      const notes = [
        `×${own.length}`,
        own[0].on_cpu && "on the CPU",
        host && `fused into ${model.describe(host.places[0])}`,
        others && own[0].kind === "launch" && `shared with ${others} more`,
      ];
      const link = button(name, () => model.selectKernel(name), { class: "link" });
      return [link, html("span", { class: "faint" }, ` ${notes.filter(Boolean).join(", ")}`)];
    });
  }

  python() {
    const places = [...this.model.selection.places].map((place) => this.model.data.places[place]);
    const lines = places.map(({ file, line }) => this.sources.get(file)?.[line]?.trim());
    return unique(lines.filter(Boolean)).map((line) => html("code", {}, line));
  }

  ops(nodes) {
    const groups = [...Map.groupBy(nodes, (node) => `${node.op} ${node.precision}`)];
    return groups.map(([op, own]) => (own.length > 1 ? `${op} ×${own.length}` : op)).join(", ");
  }

  weights(nodes) {
    const weights = new Map(nodes.flatMap((node) => node.weights));
    return [...weights].map(([name, sharding]) => [name, html("code", {}, ` ${sharding}`)]);
  }

  remarks() {
    const { selection, data } = this.model;
    const layers = new Set([...selection.places].map((place) => data.places[place].layer));
    const own = data.decisions.filter((each) => each.layer && layers.has(each.layer));
    return [...Map.groupBy(own, (each) => familyOf(each.message)).values()].map((group) => {
      const [{ layer, message }] = group;
      const more = group.length > 1 ? ` ×${group.length}` : "";
      return [html("span", { class: "faint" }, `${layer.split(".").at(-1)}${more}: `), message];
    });
  }
}
