// A toy shop with a gui, a net and a db component, a query that is sometimes slow and a connection that sometimes fails.
#include <cstdio>
#include <stdexcept>
#include <thread>
#include <unistd.h>

namespace db {
struct Index {
    bool covers(int item) { return item % 25 != 0; }
};
struct Table {
    Index index;
    void scan() { usleep(8000); }
    int query(int item) {
        if (!index.covers(item)) scan();
        return item % 7;
    }
};
}

namespace net {
struct Socket {
    void connect(int item) {
        usleep(100);
        if (item % 40 == 7) throw std::runtime_error("connection refused");
    }
    int request(int item) { return connect(item), db::Table().query(item); }
};
}

namespace gui {
struct MainForm {
    int stock = 0;
    void draw() { usleep(50); }
    void click(int item) {
        try {
            stock += net::Socket().request(item);
        } catch (const std::exception &) {
        }
        draw();
    }
};
struct PreferencesForm {
    void draw() { usleep(500); }
};
}

int main() {
    std::thread preferences([] {
        for (int i = 0; i < 20; i++) gui::PreferencesForm().draw();
    });
    gui::MainForm form;
    for (int item = 1; item <= 200; item++) form.click(item);
    preferences.join();
    printf("%d items in stock\n", form.stock);
}
