// What the colours of modules and ops stand for.

const NEUTRAL = "#8b95a3";
const PRECISION_COLOURS = new Map([
  ["f64", "#31456b"], ["f32", "#3f7fdb"], ["tf32", "#2aa5b8"], ["bf16", "#2f9e5f"],
  ["f16", "#82a51f"], ["fp8", "#ea7a1a"], ["int8", "#9b5bd1"], ["fp4", "#d6415f"],
]);
const PALETTE = ["#2f9e5f", "#d6415f", "#9b5bd1", "#ea7a1a", "#2aa5b8", "#82a51f", "#3f7fdb"];
const TIME_COLOURS = new Map([
  ["20% or more", "#c62828"], ["5% or more", "#ea7a1a"], ["1% or more", "#d4b016"],
]);
// A module takes the colour of its matmuls, rather than that of the many small ops around them.
const PRODUCT_WEIGHT = 100;

const precisionColour = (name) => PRECISION_COLOURS.get(name) ?? NEUTRAL;

class Colours {
  constructor(model) {
    this.model = model;
    const { mesh, profile, graph } = model.data;
    this.choices = ["precision", mesh.length && "sharding", profile && "time"].filter(Boolean);
    for (const node of graph) node.split = this.splitOf(node);
    this.splits = unique(graph.map((node) => node.split)).filter((split) => split !== "whole");
  }

  splitOf(node) {
    const axes = (text) => this.model.data.mesh.filter((axis) => text.split(/\W+/).includes(axis));
    const [split, pending = ""] = node.sharding.split(" pending ");
    const parts = [
      axes(split).length && `split over ${axes(split)}`,
      axes(pending).length && `partial over ${axes(pending)}`,
    ];
    return parts.filter(Boolean).join(", ") || "whole";
  }

  colour(label) {
    if (this.model.colouring === "precision") return precisionColour(label);
    if (this.model.colouring === "time") return TIME_COLOURS.get(label) ?? NEUTRAL;
    return PALETTE[this.splits.indexOf(label) % PALETTE.length] ?? NEUTRAL;
  }

  ofNode(node) {
    if (this.model.colouring === "precision") return node.precision;
    if (this.model.colouring === "sharding") return node.split;
    const { steps } = this.model.moduleOf(node.place);
    return this.ofTime(steps.filter((step) => step.places[0] === node.place));
  }

  ofModule(module) {
    if (this.model.colouring === "time") return this.ofTime(module.steps);
    const weights = new Map();
    for (const node of module.nodes) {
      const label = this.ofNode(node);
      weights.set(label, (weights.get(label) ?? 0) + (node.is_product ? PRODUCT_WEIGHT : 1));
    }
    return [...weights].sort((a, b) => b[1] - a[1])[0]?.[0];
  }

  ofTime(steps) {
    const share = (100 * total(steps, (step) => step.seconds)) / this.model.seconds;
    return [...TIME_COLOURS.keys()].find((label) => share >= parseFloat(label)) ?? "less";
  }

  legend() {
    const isTime = this.model.colouring === "time";
    const own = () => unique(this.model.data.graph.map((node) => this.ofNode(node)));
    const labels = isTime ? [...TIME_COLOURS.keys(), "less"] : own();
    return labels.map((label) => html("span", {}, swatch(this.colour(label)), label));
  }
}
