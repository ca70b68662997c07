/* One step of each_type.h: includes TEMPLATE, and then forgets the type. */
#include TEMPLATE
#undef T
#undef T_NAME
#undef T_WRAPPING
#undef T_IS_FLOAT
