from tools.dashboards import render_dashboards

for path, text in render_dashboards().items():
    path.write_text(text)
