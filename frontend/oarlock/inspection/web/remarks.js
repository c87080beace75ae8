// What the passes say of their decisions. Repeated layers share a row.

const REMARK_COLUMNS = [["pass", "short"], ["where", ""], ["times", "figure"], ["says", ""]];

const familyOf = (text) => text.replace(/(?<=\.)\d+(?![^. ;,])/g, "*");

class RemarksView {
  constructor(model) {
    this.model = model;
    const key = (each) => [each.pass_name, familyOf(each.where), familyOf(each.message)].join("\n");
    this.groups = [...Map.groupBy(model.data.decisions, key).values()];
    this.scroller = html("div", { class: "scroller" });
    this.element = html("div", {}, this.scroller);
  }

  update() {
    const none = html("p", { class: "notice" }, "The passes have nothing to remark.");
    const rows = this.groups.map((group) => this.row(group));
    this.scroller.replaceChildren(rows.length ? table(REMARK_COLUMNS, rows) : none);
  }

  row(group) {
    const { model } = this;
    const common = (key) => {
      const texts = unique(group.map((each) => each[key]));
      return texts.length > 1 ? familyOf(texts[0]) : texts[0];
    };
    const modules = group.map((each) => each.layer && model.modules.get(each.layer)).filter(Boolean);
    const places = unique(modules.flatMap((module) => module.places));
    const isChosen = places.some((place) => model.selection.places.has(place));
    const click = () => model.select(places, common("where"), { origin: "remarks" });
    const cells = [group[0].pass_name, common("where"), `${group.length}`, common("message")];
    return tableRow(REMARK_COLUMNS, cells, { class: isChosen ? "chosen" : "", on: { click } });
  }
}
