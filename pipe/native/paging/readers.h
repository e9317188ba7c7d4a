// This file declares the threads that read queued pages from the model's files, straight into their slots.
#pragma once

#include <thread>

#include "paging/model_file.h"
#include "paging/page_table.h"

class Readers {
  public:
    Readers(PageTable& table, std::vector<ModelFile> files, int threads);
    Readers(const Readers&) = delete;
    ~Readers() { stop(); }
    void stop();  // closes the table too

  private:
    void work();
    Page* most_urgent() const;

    PageTable& table_;
    std::vector<ModelFile> files_;
    std::vector<std::thread> threads_;
};
