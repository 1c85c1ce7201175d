#include <jitquant/runtime.h>
#include <stdio.h>

int main(void) {
  const char* refusal = jitquant_runtime_init();
  puts(refusal ? refusal : "ready");
  return refusal != NULL;
}
