// The modules as a tree, and the search that replaces it with what matches.

const MOST_MATCHES = 200;

class Tree {
  constructor(model, colours) {
    this.model = model;
    this.colours = colours;
    this.element = document.getElementById("tree");
    this.search = document.getElementById("search");
    this.search.addEventListener("input", () => this.update());
    this.search.addEventListener("keydown", (event) => {
      if (event.key === "Enter") this.element.querySelector(".row")?.click();
    });
  }

  update() {
    const words = this.search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const rows = words.length ? this.matches(words) : this.branch(this.model.root, 0);
    const none = words.length ? "Nothing matches." : "The ops name no modules.";
    this.element.replaceChildren(
      html("div", {}, rows.length ? rows : html("p", { class: "notice" }, none)),
    );
    this.element.querySelector(".chosen")?.scrollIntoView({ block: "nearest" });
  }

  branch(parent, depth) {
    return parent.children.flatMap((module) => [
      this.moduleRow(module, module.name, depth),
      ...(module.isOpen ? this.branch(module, depth + 1) : []),
    ]);
  }

  matches(words) {
    const { model } = this;
    const isMatch = (text) => words.every((word) => text.toLowerCase().includes(word));
    const ownOps = (module) =>
      module.nodes.filter((node) => model.moduleOf(node.place) === module).map((node) => node.op);
    const modules = [...model.modules.values()].slice(1);
    const named = modules.filter((module) => isMatch(module.path));
    const byOp = modules.filter((m) => !isMatch(m.path) && isMatch(`${m.path} ${ownOps(m)}`));
    const kernels = unique(model.data.steps.map((step) => step.name)).filter(isMatch);
    const found = [
      ...kernels.map((name) => () => this.kernelRow(name)),
      ...[...named, ...byOp].map((module) => () => this.moduleRow(module, module.path, null)),
    ];
    const hidden = found.length - MOST_MATCHES;
    const more = hidden > 0 ? [html("p", { class: "notice" }, `and ${hidden} more`)] : [];
    return [...found.slice(0, MOST_MATCHES).map((build) => build()), ...more];
  }

  /** A match has no depth, and does not fold. */
  moduleRow(module, label, depth) {
    const { model, colours } = this;
    const folds = depth !== null && module.children.length > 0;
    const toggle = (event) => {
      event.stopPropagation();
      model.toggle(module, "tree");
    };
    const fold = html("span", { class: "fold", on: folds ? { click: toggle } : {} },
      folds && (module.isOpen ? "▾" : "▸"));
    const share = total(module.steps, (step) => step.seconds) / model.seconds;
    return html(
      "div",
      {
        class: module === model.selection.home ? "row chosen" : "row",
        role: "treeitem",
        title: module.path,
        style: { "padding-left": `${2 + 12 * depth}px` },
        on: { click: () => model.selectModule(module, "tree") },
      },
      fold,
      swatch(colours.colour(colours.ofModule(module))),
      html("span", { class: "label" }, label),
      share > 0 && html("span", { class: "faint" }, percent(share)),
    );
  }

  kernelRow(name) {
    return html(
      "div",
      { class: "row", role: "treeitem", on: { click: () => this.model.selectKernel(name) } },
      html("span", { class: "fold" }, "@"),
      html("span", { class: "label" }, name),
      html("span", { class: "faint" }, "kernel"),
    );
  }
}
