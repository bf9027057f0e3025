"""The function by which several threads run a series of compiled loops together, without the GIL between them.

`drive(arguments, jobs, count, state, rank, threads)` is called once on each thread. A job is one loop: the number of
its first piece, and how many it has. The pieces follow the jobs, each as `PIECE` has it. `state` starts as zeros: the
number of pieces that are done, and a flag for each that says that it is taken. A thread starts with the same piece of
each loop, which its cache may still hold, and then takes what the others have not. So a thread that comes late, or
never, delays nobody.
"""

NAME = "drive"
PIECE = "function", "arrays", "offsets", "numbers", "table", "row", "rows", "column", "columns"

_FIELDS = "\n".join(
    f"  %at.{name} = getelementptr i64, ptr %piece, i64 {at}\n  %{name} = load i64, ptr %at.{name}"
    for at, name in enumerate(PIECE)
)

SOURCE = f"""\
define void @{NAME}(ptr %arguments, ptr %jobs, i64 %count, ptr %state, i64 %rank, i64 %threads) nounwind {{
entry:
  %pieces = getelementptr [2 x i64], ptr %jobs, i64 %count
  %flags = getelementptr i64, ptr %state, i64 1
  br label %job
job:
  %number = phi i64 [0, %entry], [%next.number, %ended]
  %at.first = getelementptr [2 x i64], ptr %jobs, i64 %number, i64 0
  %at.size = getelementptr [2 x i64], ptr %jobs, i64 %number, i64 1
  %first = load i64, ptr %at.first
  %size = load i64, ptr %at.size
  %end = add i64 %first, %size
  %scaled = mul i64 %size, %rank
  %own = udiv i64 %scaled, %threads
  br label %claim
claim:
  %turn = phi i64 [0, %job], [%next.turn, %tried]
  %ahead = add i64 %own, %turn
  %wrapped = urem i64 %ahead, %size
  %index = add i64 %first, %wrapped
  %flag = getelementptr i64, ptr %flags, i64 %index
  %taken = atomicrmw xchg ptr %flag, i64 1 monotonic
  %is.free = icmp eq i64 %taken, 0
  br i1 %is.free, label %run, label %tried
run:
  %piece = getelementptr [{len(PIECE)} x i64], ptr %pieces, i64 %index
{_FIELDS}
  %callee = inttoptr i64 %function to ptr
  %a = getelementptr i8, ptr %arguments, i64 %arrays
  %o = getelementptr i8, ptr %arguments, i64 %offsets
  %n = getelementptr i8, ptr %arguments, i64 %numbers
  call void %callee(ptr %a, ptr %o, ptr %n, i64 %table, i64 %row, i64 %rows, i64 %column, i64 %columns, i64 0)
  atomicrmw add ptr %state, i64 1 acq_rel
  br label %tried
tried:
  %next.turn = add i64 %turn, 1
  %has.more = icmp ult i64 %next.turn, %size
  br i1 %has.more, label %claim, label %wait
wait:
  %done = load atomic i64, ptr %state acquire, align 8
  %is.done = icmp uge i64 %done, %end
  br i1 %is.done, label %ended, label %yield
yield:
  call i32 @sched_yield()
  br label %wait
ended:
  %next.number = add i64 %number, 1
  %goes.on = icmp ult i64 %next.number, %count
  br i1 %goes.on, label %job, label %exit
exit:
  ret void
}}
declare i32 @sched_yield()
"""
